"""Work out the scope of a case's status."""

from dataclasses import replace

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
