"""Private. Stored rows to terminal, HTML and plots."""
