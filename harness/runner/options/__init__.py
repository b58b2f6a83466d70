"""Check flags, keywords and suite files, and turn them into a `RunOptions`.

`schema.py` declares every option. This package may read files and the environment. It writes nothing, starts no process
and runs none of the user's code.
"""
