"""A plain loop on one runtime's own API, with nothing of the harness in it. Each line on stdin asks for a turn."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch


def _call(backend: str, threads: int, saved: str, onnx: str, artefact: str) -> Callable[[], object]:
    torch.set_num_threads(threads)
    module, picture = torch.load(saved, weights_only=False)  # written by the observer, a moment ago
    if backend == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])
        feed = {session.get_inputs()[0].name: picture.numpy()}
        return lambda: session.run(None, feed)
    if backend == "tvm":
        os.environ["TVM_NUM_THREADS"] = str(threads)
        import tvm.relax

        from harness.backends.tvm import runtime

        machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(Path(artefact, "model.so"))), tvm.cpu())
        weights = map(tvm.runtime.from_dlpack, runtime._read_weights(Path(artefact)))
        return partial(machine["main"], tvm.runtime.tensor(picture.numpy()), *weights)
    if backend == "inductor":
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = artefact
        from torch._inductor import config

        config.freezing = True  # torchvision has imported this already, so it is too late for the variable
        config.cpp_wrapper = True
        module = torch.compile(module)
    return lambda: module(picture)


def main() -> None:
    backend, threads, *files = sys.argv[1:]
    call = _call(backend, int(threads), *files)
    with torch.inference_mode() if backend == "eager" else torch.no_grad():
        for line in sys.stdin:
            warm_s, calls = json.loads(line)
            until = time.perf_counter() + warm_s
            while time.perf_counter() < until:
                call()
            ticks = [time.perf_counter_ns()]
            for _ in range(calls):
                call()
                ticks.append(time.perf_counter_ns())
            print(json.dumps(ticks), flush=True)


if __name__ == "__main__":
    main()
