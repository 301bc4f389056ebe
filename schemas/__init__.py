"""What crosses the wire: requests, events, jobs, subjects and limits. No I/O."""
