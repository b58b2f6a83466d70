"""A model of which a backend compiles the largest parts that it gets right, as `--partial` asks.

The build stage is a search (`search.py`). It records what reaches each module (`survey.py`), builds modules
(`builds.py`), and runs those builds beside eager (`checking.py`). The whole model, with the chosen builds swapped in
(`swapping.py`), is then verified and timed like a forward pass.
"""

from dataclasses import replace

from harness.core.errors import BadInput
from harness.core.job import FORWARD
from harness.core.model_spec import EXPORTED_ORIGINS, GENERATE, ModelSpec
from harness.core.parts import PARTIAL
from harness.core.protocol import BackendInfo, Declined
from harness.core.rows import BASELINE, PRECISIONS, Row
from harness.programs.kind import Kind
from harness.programs.partial import files, saving

_FLOAT32 = ("fp32", "tf32")


def could_take(row: Row, origin: str | None) -> bool:
    """Return whether `--partial` could be added to the run of this row, whose model has this origin."""
    has_modules = row.program == FORWARD and origin not in EXPORTED_ORIGINS
    return has_modules and not row.end_to_end and row.precision in _FLOAT32 and row.backend != BASELINE


def _complete_spec(spec: ModelSpec) -> ModelSpec:
    if spec.keep:
        spec = replace(spec, partial=True)
    if spec.partial and spec.origin in EXPORTED_ORIGINS:
        raise BadInput(f"{spec.name} is already a single graph, so --partial has no modules to choose among")
    if spec.partial and (spec.end_to_end or spec.task == GENERATE):
        flag = "--end-to-end" if spec.end_to_end else f"--task {GENERATE}"
        raise BadInput(f"--partial cannot go with {flag}; let build() return a function that does the whole job")
    return spec


def _declines(backend: BackendInfo) -> str | None:
    if backend.file_precision:
        return "An ONNX file of your own is one graph, so it cannot be run in parts."
    return None if backend.runs else "It only builds, and --partial must run each part to check it."


def _searching(variant: str, backend: BackendInfo) -> BackendInfo:
    """Describe the backend as the search presents it. The baseline runs the untouched model, and is not changed."""
    if variant == BASELINE:
        return backend
    reason = f"--partial compiles only in {' and '.join(_FLOAT32)}."
    # A backend that needs fixed shapes gets a build for each shape of a part, so it can take a model with free axes.
    declined = [entry for entry in backend.declined if entry.precision in _FLOAT32 and not entry.dynamic]
    declined += [replace(entry, dynamic=True) for entry in declined]
    declined += [
        Declined(precision=precision, dynamic=dynamic, reason=reason)
        for precision in PRECISIONS
        for dynamic in (False, True)
        if precision not in _FLOAT32
    ]
    return replace(backend, reads="module", builds=True, searches=True, times_kernels=True, declined=declined)


KIND = Kind(
    name=PARTIAL,
    program="harness.programs.partial.program:Partial",
    applies=lambda spec: spec.partial,
    complete_spec=_complete_spec,
    verified_as=FORWARD,
    declines=_declines,
    lists_declined=False,
    adapt_backend=_searching,
    resume_build=files.abandon_current,
    build_fields=files.row_fields,
    refusals={
        "explain": "explain searches the whole model, and tries --partial by itself; leave out --partial",
        "tune": "--partial compiles only in fp32, so leave it out",
    },
    assemble=saving.assemble,
)
