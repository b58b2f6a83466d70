"""Describe the machine that a run is on, watch its load, and lock it so that runs do not disturb each other."""
