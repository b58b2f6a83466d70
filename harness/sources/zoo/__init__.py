"""Private. Other libraries' models: one module for each of `spec.ZOOS`, with `load(request)`."""
