"""Decide whether a backend's outputs are right. This package runs in a worker, which loads and calls the backend.

`reference/` chooses the test inputs and stores their right answers. `comparators.py` picks the rule by which a backend
is compared with those answers. `tensors.py` does not import torch, so the parent may import that module.
"""
