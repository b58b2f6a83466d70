"""Stores, reads and compares runs, and holds the build cache and the statistics.

Of torchderby's packages, this package imports only `core`. It never imports torch.
"""
