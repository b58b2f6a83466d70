"""Private. Flags to calls, progress and exit status."""
