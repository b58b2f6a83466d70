"""Private. Outputs to a status, as pure functions."""
