"""Take one case through the reference, export, build and verify stages, and try other recipes if it fails."""
