"""Work that may hang or crash, run in child processes that can be killed."""
