"""The worker, a child process that answers the requests of `core.protocol` and measures every reported time.

A worker may import torch, models and compilers, and writes only to the folders that a request names. The worker that
times the control workload must not import torch, so neither may `__main__.py`, `fork_server.py`, `requests.py`,
`control_workload.py` or `turns.py`.
"""
