"""Export a model to the files that compilers read, quantise those files, and evaluate ONNX files."""
