"""What a user would write instead of `check`: export, run in ONNX Runtime, and compare once."""

import runpy
import sys
import tempfile

import onnxruntime
import torch

module, inputs = runpy.run_path(sys.argv[1])["build"]()
with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    torch.onnx.export(module, inputs, f"{folder}/model.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CPUExecutionProvider"])
    feed = {one.name: tensor.numpy() for one, tensor in zip(session.get_inputs(), inputs, strict=True)}
    torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), module(*inputs), rtol=1e-3, atol=1e-3)
