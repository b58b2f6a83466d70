"""What a user would write instead of `run`: one process, three runtimes, allclose, and two seconds of calls each."""

import runpy
import statistics
import sys
import tempfile
import time

import onnxruntime
import torch

module, inputs = runpy.run_path(sys.argv[1])["build"]()
with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    torch.onnx.export(module, inputs, f"{folder}/model.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CPUExecutionProvider"])
    feed = {one.name: tensor.numpy() for one, tensor in zip(session.get_inputs(), inputs, strict=True)}
    compiled = torch.compile(module, options={"freezing": True})
    calls = {
        "eager": lambda: module(*inputs),
        "inductor": lambda: compiled(*inputs),
        "onnxruntime": lambda: torch.from_numpy(session.run(None, feed)[0]),
    }
    for name, call in calls.items():
        torch.testing.assert_close(call(), module(*inputs), rtol=1e-3, atol=1e-3)
        times, end = [], time.perf_counter() + 2
        while (start := time.perf_counter()) < end:
            call()
            times.append(time.perf_counter() - start)
        print(name, round(1e3 * statistics.median(times), 2), "ms")
