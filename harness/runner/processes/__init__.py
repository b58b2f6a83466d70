"""Start, call and end worker processes, in this Python or in another."""
