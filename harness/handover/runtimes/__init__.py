"""Private. Each file here becomes a saved folder's runtime.py, so it imports nothing of ours.

Its `load(folder, device, threads)` returns a function from the model's input tensors to its output tensors, as lists.
"""
