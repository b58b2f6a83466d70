"""Turn a MODEL argument into a `Workload`, store a snapshot of the workload, and fingerprint it for the cache.

`spec`, `live` and `live_data` do not import torch, so the parent process may use them. Most other modules do, and run
in workers. The package may import `suites`, `harness.backends.export`, `harness.data` and `harness.core`.
"""
