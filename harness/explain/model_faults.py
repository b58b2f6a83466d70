"""Recognise the faults that lie in how the model is written, which a search of subgraphs would blame on a tool."""

from dataclasses import replace

from harness.causes import known
from harness.core.errors import first_few
from harness.core.protocol import OperatorFault
from harness.core.rows import Row
from harness.explain.fault_reducer import FaultReducer
from harness.subgraphs.protocol import FindState

_PARAMETRIZATIONS = "parametrizations"  # PyTorch keeps a layer's parametrizations in a submodule of this name.


def with_state(reducer: FaultReducer) -> Row | None:
    """Return the row with its cause if it is wrong because an ONNX file cannot keep the model's state, or else None."""
    fault = reducer.fault
    if fault.failure or fault.case.info.reads != "onnx" or not (paths := reducer.call_extractor(FindState()).paths):
        return None
    cause = known.causes()["model-keeps-state"]
    why, fix = (known.filled(text, {"names": first_few(paths)}) for text in (cause.cause, cause.fix))
    return replace(fault.row, blame=cause.blame, cause=cause.id, why=why, fix=fix, culprit=paths[0].rpartition(".")[0])


def faulty_operator(reducer: FaultReducer) -> OperatorFault | None:
    """Return a custom operator that fails `torch.library.opcheck`, unless the search showed the fault without it."""
    parts = reducer.smallest.parts if reducer.smallest else []
    only_operators = reducer.smallest is not None and reducer.smallest.form in ("graph", "file")
    for fault in () if reducer.general else reducer.fault.case.model.info.operator_faults:
        if not only_operators or any(part.operator.startswith(fault.operator) for part in parts):
            return fault
    return None


def with_faulty_operator(row: Row, reducer: FaultReducer) -> Row:
    """Blame the model for a custom operator that fails `torch.library.opcheck`, unless another cause is known."""
    fault = faulty_operator(reducer)
    cause = known.causes()[fault.cause] if fault else None
    if not fault or not cause or row.cause not in (known.UNKNOWN, cause.id):
        return row
    why = f"{cause.cause} torch.library.opcheck says of {fault.operator}: {fault.message}"
    return replace(row, blame=cause.blame, cause=cause.id, why=why, fix=cause.fix)


def with_parametrization(row: Row) -> Row:
    """If the fault is in a parametrization of a weight, name the weight's layer, and advise removing it."""
    names = (row.culprit or "").split(".")
    if _PARAMETRIZATIONS not in names[:-1]:
        return row
    position = names.index(_PARAMETRIZATIONS)
    fix = (
        "This step only computes a weight from a parametrization. Store the weight before you export or compile, with "
        f'torch.nn.utils.parametrize.remove_parametrizations(layer, "{names[position + 1]}").'
    )
    return replace(row, culprit=".".join(names[:position]), fix=fix)
