"""The backends, with one package for each compiler.

A backend builds and runs a model. It never reads a clock or judges an output, and it imports only `harness.core` and
this package. A compiler's package holds:

- `__init__.py`: the `Backend` classes and their `Runnable`.
- `runtime.py`: the code that loads and runs the artefact. The `Runnable` uses this file, and saved folders and
  reproductions get a copy of it, so it must not import torchderby.
- `reproduction.py.jinja`: the part of a reproduction's script that calls the compiler.

No compiler's package imports another's. The code that they share is in these packages:

- `export/` writes the ONNX files and `torch.export` archives that compilers read.
- `pytorch/` has the base classes of the backends that run a model through PyTorch.
- `torchao/` has what eager and Inductor share at int8.
"""
