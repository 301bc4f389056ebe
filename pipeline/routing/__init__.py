"""Sends a request to the decode worker that has its prefix cached. No I/O."""
