"""Time the cases that are right, and turn their samples into speed-ups and ranks."""
