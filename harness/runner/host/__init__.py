"""The machine that a run is on: what it is, what else it is doing, and the lock that keeps other runs away."""
