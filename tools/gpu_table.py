"""Write the manual's table of what has run on a GPU, from the runs in gpu-runs/ and from nothing else."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.core.rows import PRECISIONS, Row
from harness.results import runs
from harness.results.runs import Run

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference" / "gpu.md"
_PLACE = re.compile(r"(?<=<!-- python -m tools\.gpu_table -->\n).*?(?=<!-- end -->)", re.DOTALL)
_BACKENDS = (
    *("eager", "eager:channels-last", "inductor", "inductor:reduce-overhead", "inductor:max-autotune", "inductor:aot"),
    *("torchscript", "onnxruntime", "tensorrt", "tvm"),
)


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _cell(rows: Sequence[Row]) -> str:
    """Each model by its latest row."""
    latest = {row.model: row.status for row in rows}
    return ", ".join(model if status == "ok" else f"{model} (`{status}`)" for model, status in latest.items())


def _lines(found: Sequence[Run]) -> Iterator[str]:
    rows = [row for run in found for row in run.rows if row.device == "cuda" and row.status != "unavailable"]
    precisions = [one for one in PRECISIONS if any(row.precision == one for row in rows)]
    yield from (_line("Backend", "Version", *precisions), "|---" * (2 + len(precisions)) + "|")
    for backend in _BACKENDS:
        own = [row for row in rows if row.backend == backend]
        versions = ", ".join(dict.fromkeys(str(row.version) for row in own)) or "no stored run"
        yield _line(
            f"`{backend}`", versions, *(_cell([row for row in own if row.precision == one]) for one in precisions)
        )
    if found:
        yield from ("", _line("Run", "GPU", "Driver"), "|---|---|---|")
    for run in found:
        yield _line(
            f"[{run.id}](../../gpu-runs/{run.folder.name}/run.json)", run.manifest.machine.gpu, run.manifest.gpu.driver
        )


def page(folder: Path = ROOT / "gpu-runs") -> str:
    found = sorted((runs.read(file.parent) for file in folder.glob("*/run.json")), key=lambda run: run.manifest.started)
    table = "".join(f"{line}\n" for line in _lines([run for run in found if run.manifest.machine.gpu]))
    return _PLACE.sub(lambda _: table, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
