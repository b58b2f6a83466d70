"""The types that every package shares. This package imports no other of ours, and only `tensors` imports torch."""
