"""What `--partial` gains on models that do not export whole, and what its search costs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import TORCHDERBY, measure
from harness.core.paths import ROOT

_EXAMPLES = {"mask_rcnn": ("--weights=synthetic",), "diffusion": (), "cascade": ()}


def _row(folder: Path, *arguments: Any) -> dict[str, Any]:
    """Run with an empty cache, and return ONNX Runtime's row."""
    rows = measure([*TORCHDERBY, "run", *arguments, "--backend=onnxruntime", "--budget=30", "--json"], folder)["rows"]
    row: dict[str, Any] = next(row for row in rows if row["backend"] == "onnxruntime")
    assert row["status"] == "ok", row["reason"]
    return row


def _described(row: dict[str, Any]) -> str:
    speed = f"{row['latency_ms']:.3g} ms, {row['speedup']:.2f}× ({row['speedup_low']:.2f} to {row['speedup_high']:.2f})"
    if not row["parts"]:
        return f"{speed}, built in {row['build_s']:.1f} s"
    compiled = [part for part in row["parts"] if part["status"] == "compiled"]
    builds_s = sum(part["build_s"] for part in compiled)
    return (
        f"{speed}; compiled parts: {len(compiled)}, with a share of {row['compiled_share']:.2f}; the search took "
        f"{row['build_s']:.1f} s, which is {row['build_s'] / builds_s:.1f} times the {builds_s:.1f} s of their builds"
    )


def applications(folder: Path, once: Once) -> Iterator[str]:
    for name, flags in _EXAMPLES.items():
        step = f"partial-{name}"
        row = once(step, partial(_row, folder / step, ROOT / "examples" / f"{name}.py", *flags, "--partial"))
        yield f"{name}: {_described(row)}"
    for step, flags in {"resnet50-whole": (), "partial-resnet50": ("--partial",)}.items():
        yield f"{step}: {_described(once(step, partial(_row, folder / step, 'resnet50', *flags)))}"
