"""A file of requests to a file of replies, in a way that can be interrupted."""
