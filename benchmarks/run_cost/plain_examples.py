"""What a user would write to run all of their examples on eager and on ONNX Runtime. It prints the seconds taken."""

import runpy
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch

module, inputs = runpy.run_path(sys.argv[1])["build"]()
with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    torch.onnx.export(module, inputs, f"{folder}/model.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    # Each runtime has its own loop, since idle threads of one would slow the other down.
    started = time.perf_counter()
    for call in (lambda x: module(torch.from_numpy(x)), lambda x: session.run(None, {name: x})):
        for file in sorted(Path(sys.argv[2]).iterdir()):
            call(np.load(file)[None])
    print(time.perf_counter() - started)
