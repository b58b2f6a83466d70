"""Extract subgraphs from a model and try a backend on them, for `explain`.

A subgraph's inputs are the values that reached it in the whole model. This package runs in workers, and writes only to
the folders that it is given. The parent imports only `protocol.py`.
"""
