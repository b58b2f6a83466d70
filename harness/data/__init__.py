"""Read a user's weights, examples and labels, and make synthetic weights and images.

`checkpoints`, `pickles` and `weights` handle weights, `synthetic` makes weights and images, and the other modules
handle examples and labels. This package imports only `harness.core`, and never runs code from a user's file.
"""
