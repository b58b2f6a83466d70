"""Create or resume a stored run, and write its rows as they come."""
