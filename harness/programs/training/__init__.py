"""A training step, as `--task train` asks: the forward pass, the backward pass and the optimiser's update.

A backend compiles a module that returns the loss (`losses.py`), and `step.py` does the rest. The loss is verified and
timed as any model's output is. The gradients, buffers and updates are checked beside that (`reference.py`).
"""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.backend import Shapes
from harness.core.errors import BadInput
from harness.core.model_spec import EXPORTED_ORIGINS, TRAIN, ModelSpec
from harness.core.protocol import BackendInfo
from harness.programs.kind import Kind

_ONLY_FOR_INFERENCE = ("freezing", "inference_mode")  # the additions of recipes that do nothing while gradients are on
_NOTHING_TO_SAVE = "a training step leaves nothing to save; use torch.compile with the row's recipe in your own loop"


def _complete_spec(spec: ModelSpec) -> ModelSpec:
    if spec.task != TRAIN:
        return spec
    if spec.origin in EXPORTED_ORIGINS:
        raise BadInput(f"{spec.name} was exported for inference, so --task {TRAIN} needs its PyTorch model")
    if spec.labels:
        raise BadInput(f"--task {TRAIN} scores no --labels; make the targets an input of the module, and use --data")
    others = {"--end-to-end": spec.end_to_end, "--partial": spec.partial or spec.keep, "--outputs": spec.outputs}
    if flag := next((flag for flag, value in others.items() if value), None):
        raise BadInput(f"--task {TRAIN} compiles the whole model with its loss, so {flag} cannot go with it")
    return spec


def _declines(backend: BackendInfo) -> str | None:
    return None if backend.trains else "It only infers, so it cannot take a training step."


def _with_training_recipes(variant: str, backend: BackendInfo) -> BackendInfo:
    lists = [
        replace(listed, recipes=[recipe for recipe in listed.recipes if set(recipe).isdisjoint(_ONLY_FOR_INFERENCE)])
        for listed in backend.recipes
    ]
    return replace(backend, recipes=lists)


def _phase_fields(phases_ms: Sequence[float], shapes: Shapes) -> dict[str, float]:
    return dict(zip(("forward_ms", "backward_ms", "update_ms"), phases_ms, strict=True))


KIND = Kind(
    name="training",
    program="harness.programs.training.program:Training",
    applies=lambda spec: spec.task == TRAIN,
    complete_spec=_complete_spec,
    tasks={TRAIN: "harness.programs.training.program:Train"},
    case_word=TRAIN,
    declines=_declines,
    adapt_backend=_with_training_recipes,
    phase_fields=_phase_fields,
    locates_faults=True,
    refusals={"tune": "tune searches for a build to deploy, and a training step has none", "save": _NOTHING_TO_SAVE},
)
