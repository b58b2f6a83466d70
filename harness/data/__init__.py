"""Private. Users' weights, pictures and labels."""
