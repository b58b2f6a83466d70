"""Runs an ONNX file. It imports nothing of torchderby, since saved folders and reproductions get a copy of it."""

from pathlib import Path


def start(path, threads, lacks=None):
    import onnx
    import onnxruntime

    if any(node.op_type == lacks for node in onnx.load(path).graph.node):
        raise RuntimeError(f"Bolt has no kernel for {lacks}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def load(folder, device, threads):
    return start(Path(folder) / "artefact" / "built.onnx", threads)
