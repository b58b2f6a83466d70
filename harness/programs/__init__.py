"""The kinds of workload: what one timed call is, what a backend compiles for it, and how it is verified and saved.

The basic kind is a forward pass of a module, and `program.Program` implements it. Every other kind is a package here.
Its `__init__.py` holds a `kind.Kind`, with the facts that the parent process needs, and its `program.py` holds a
subclass of `Program`, which workers use. `registry.KINDS` lists them all.
"""
