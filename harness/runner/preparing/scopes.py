"""Work out the scope of a case's status."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core import shape_conditions
from harness.core.backend import Shapes
from harness.core.errors import first_few
from harness.core.rows import Row
from harness.core.scope import Scope, guards_in
from harness.runner.planning.cases import Case
from harness.runner.preparing.backend_process import Artefacts, folder_of


def scope_of(case: Case, artefacts: Artefacts) -> Scope:
    """Return the model's scope, widened to all the shapes that the build serves, and with the export's conditions."""
    scope = case.model.info.scope
    served = case.model.settings.shapes or (case.model.info.shapes,)
    inputs = []
    for entry, shapes in zip(scope.inputs, zip(*served, strict=True), strict=True):
        lengths = list(zip(*shapes, strict=True))
        inputs.append(replace(entry, least=list(map(min, lengths)), most=list(map(max, lengths))))
    scope = replace(scope, inputs=inputs)
    if guards := guards_in(folder_of(artefacts.export), folder_of(artefacts.build)):
        return replace(scope, conditions=guards.conditions, graph_conditions=guards.graph_conditions)
    return scope


def _has_gaps(listed: Sequence[Shapes]) -> bool:
    """Return whether some axis has an unlisted length between two of its listed lengths."""
    lengths = (set(axis) for shapes in zip(*listed, strict=True) for axis in zip(*shapes, strict=True))
    return any(max(axis) - min(axis) >= len(axis) for axis in lengths)


def _only_listed(scope: Scope, listed: Sequence[Shapes]) -> Scope:
    free_axes = [
        (position, axis)
        for position, entry in enumerate(scope.inputs)
        for axis, (least, most) in enumerate(zip(entry.least, entry.most, strict=True))
        if least < most
    ]
    return replace(scope, conditions=[" or ".join(shape_conditions.as_in(shapes, free_axes) for shapes in listed)])


def _note_on_conditions(scope: Scope) -> str | None:
    """Return a note on the conditions, other than those which only say that two inputs have the same length."""
    names = [entry.name for entry in scope.inputs]
    limits = [
        shape_conditions.with_names(condition, names)
        for condition in scope.conditions
        if not shape_conditions.only_ties_inputs(condition)
    ]
    return f"Within its range, it is verified only where {first_few(limits)}." if limits else None


def with_scope(row: Row, case: Case, artefacts: Artefacts, sizes_compared: int) -> Row:
    """Return a verified row with its scope, and with a note if the scope leaves out a part of the listed range.

    If nothing between the listed shapes could be compared, as for a model that keeps state, only those are in scope.
    """
    scope = scope_of(case, artefacts)
    listed = case.model.settings.shapes
    note = _note_on_conditions(scope)
    if row.status == "ok" and _has_gaps(listed) and not (sizes_compared or case.model.info.data_shapes):
        scope = _only_listed(scope, listed)
        note = "No shape between the listed ones could be compared, so it is verified only at those."
    return replace(row, scope=scope).with_notes(row.current_note, note)
