"""Find the known causes of failures in an error message or a log. This package imports only `harness.core`.

The causes themselves are data, in catalogue/.
"""
