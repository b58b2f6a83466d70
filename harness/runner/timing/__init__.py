"""Time the cases that passed verification, and turn their samples into speed-ups and ranks."""
