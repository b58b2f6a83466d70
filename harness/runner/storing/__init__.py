"""Create or resume a stored run, and write each row as soon as it is known."""
