"""`headrace up`: runs the broker and every stage as child processes, and restarts those that die."""
