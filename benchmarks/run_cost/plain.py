"""What a user would write in place of each of torchderby's jobs: one process, one `allclose`, and no interval.

Usage: plain.py JOB [ARGUMENT ...]. Each function imports only what its own script would.
"""

import json
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_TIMED_S = 2


def _time(name: str, call: Callable[[], Any]) -> None:
    call()
    times, end = [], time.perf_counter() + _TIMED_S
    while (start := time.perf_counter()) < end or len(times) < 3:
        call()
        times.append(time.perf_counter() - start)
    print(name, round(1e3 * statistics.median(times), 2), "ms")


def _build(model: str) -> Any:
    import torch

    built = runpy.run_path(model)["build"]()
    torch.set_grad_enabled(False)
    return built


def _session(file: str) -> Callable[..., Any]:
    import onnxruntime
    import torch

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda tensor: torch.from_numpy(session.run(None, {name: tensor.numpy()})[0])


def _exported(module: Any, inputs: Any, file: str = "model.onnx", **options: Any) -> Callable[..., Any]:
    import torch

    torch.onnx.export(module, inputs, file, dynamo=True, verbose=False, **options)
    return _session(file)


def _require_close(got: Any, expected: Any) -> None:
    import torch

    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


def run(model: str) -> None:
    import torch

    module, inputs = _build(model)
    compiled = torch.compile(module, options={"freezing": True})
    for name, call in {"eager": module, "inductor": compiled, "onnxruntime": _exported(module, inputs)}.items():
        _require_close(call(*inputs), module(*inputs))
        _time(name, lambda call=call: call(*inputs))


def check(model: str, data: str | None = None) -> None:
    """Each runtime has its own loop over the examples, since idle threads of one would slow the other down."""
    import numpy as np
    import torch

    module, inputs = _build(model)
    exported = _exported(module, inputs)
    examples = torch.from_numpy(np.load(data)).split(1) if data else inputs
    _require_close(*(torch.cat(list(map(call, examples))) for call in (exported, module)))


def explain(model: str) -> None:
    """Descend into the first module that OpenVINO rejects."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    import torch

    module, inputs = _build(model)
    calls = {}
    hooks = [layer.register_forward_pre_hook(calls.__setitem__) for layer in module.modules()]
    module(*inputs)
    for hook in hooks:
        hook.remove()

    def fails(layer: Any) -> bool:
        torch.onnx.export(layer, calls[layer], "part.onnx", dynamo=True, verbose=False)
        try:
            openvino.compile_model("part.onnx", "CPU")
        except RuntimeError:
            return True
        return False

    culprit = module
    assert fails(culprit)
    while child := next(filter(fails, culprit.children()), None):
        culprit = child
    print(culprit)


def tune(model: str, data: str) -> None:
    """Quantise by each of ONNX Runtime's methods, and give each build's agreement with eager and its time."""
    import numpy as np
    import torch
    from onnxruntime import quantization

    module, inputs = _build(model)
    examples = torch.from_numpy(np.load(data)).split(1)
    _exported(module, inputs, "fp32.onnx", input_names=["x"], external_data=False)
    quantization.quant_pre_process("fp32.onnx", "ready.onnx", skip_symbolic_shape=True)

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._feeds = ({"x": example.numpy()} for example in examples[:64])

        def get_next(self) -> Any:
            return next(self._feeds, None)

    quantization.quantize_dynamic("ready.onnx", "dynamic.onnx", weight_type=quantization.QuantType.QUInt8)
    for method in ("MinMax", "Percentile"):
        options = {"per_channel": True, "calibrate_method": quantization.CalibrationMethod[method]}
        quantization.quantize_static("ready.onnx", f"{method}.onnx", Reader(), **options)
    expected = torch.cat(list(map(module, examples[64:]))).argmax(1)
    _time("eager", lambda: module(*inputs))
    for name in ("fp32", "dynamic", "MinMax", "Percentile"):
        call = _session(f"{name}.onnx")
        print(name, (torch.cat(list(map(call, examples[64:]))).argmax(1) == expected).float().mean())
        _time(name, lambda call=call: call(*inputs))


def partial(model: str) -> None:
    """The user knows that only the module `network` can be exported."""
    module, inputs = _build(model)
    expected = module(*inputs)
    _time("eager", lambda: module(*inputs))
    module.network.forward = _exported(module.network, inputs)
    _require_close(module(*inputs), expected)
    _time("onnxruntime", lambda: module(*inputs))


def generate(name: str, new_tokens: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(name).eval()
    prompt = torch.randint(1000, (1, 32))
    options = {"min_new_tokens": int(new_tokens), "max_new_tokens": int(new_tokens), "do_sample": False}
    expected = network.generate(prompt, **options)
    _time("eager", lambda: network.generate(prompt, **options))
    network.forward = torch.compile(network.forward)
    print((network.generate(prompt, **options, cache_implementation="static") == expected).all())
    _time("inductor", lambda: network.generate(prompt, **options, cache_implementation="static"))


def train(model: str) -> None:
    import torch

    module, inputs = runpy.run_path(model)["build"]()
    optimiser = torch.optim.SGD(module.train().parameters(), lr=1e-6)

    def step(network: Any) -> Any:
        optimiser.zero_grad()
        (loss := network(*inputs).square().mean()).backward()
        optimiser.step()
        return loss.detach()

    compiled = torch.compile(module)
    _require_close(step(compiled), step(module))
    _time("eager", lambda: step(module))
    _time("inductor", lambda: step(compiled))


def answer(file: str, image: str) -> None:
    import numpy as np
    import onnxruntime
    from PIL import Image

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (entry,) = session.get_inputs()
    pixels = np.asarray(Image.open(image).convert("RGB").resize(entry.shape[2:]), np.float32) / 255
    print(session.run(None, {entry.name: pixels.transpose(2, 0, 1)[None]})[0].shape)


def _table(folder: Path) -> Any:
    import pandas as pd

    started = json.loads((folder / "run.json").read_bytes())["started"]
    return pd.read_parquet(folder / "cases.parquet").assign(started=pd.Timestamp(started))


def compare() -> None:
    old, new = (_table(folder).set_index("case") for folder in sorted(Path("results").iterdir())[-2:])
    print(new.latency_ms / old.latency_ms)


def _chart(table: Any, file: Path) -> str:
    from matplotlib.figure import Figure

    table.plot.barh(x="case", y="speedup", ax=(figure := Figure()).subplots())
    figure.savefig(file)
    return f'<img src="{file.name}">{table.to_html()}'


def report() -> None:
    Path("page.html").write_text(_chart(_table(max(Path("results").iterdir())), Path("speedups.svg")))


def publish() -> None:
    """Write a page with a chart for each run that has none yet, and a chart of the history."""
    import pandas as pd
    from matplotlib.figure import Figure

    (site := Path("site")).mkdir(exist_ok=True)
    tables = {folder.name: _table(folder) for folder in Path("results").iterdir()}
    for name, table in tables.items():
        if not (page := site / f"{name}.html").exists():
            page.write_text(_chart(table, site / f"{name}.svg"))
    history = pd.concat(tables.values()).pivot_table("latency_ms", "started", "case")
    history.plot(ax=(figure := Figure()).subplots())
    figure.savefig(site / "history.svg")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
