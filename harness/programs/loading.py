"""Make the workload that a `ModelSpec` names, in the form that its kind of program needs."""

from harness.core.errors import BadInput
from harness.core.workload import Workload
from harness.models.load_context import LoadContext
from harness.programs import registry


def load(context: LoadContext) -> Workload:
    """Read the model, and adapt it. The kind is chosen again in between, since the model may name its own task."""
    spec = context.spec
    workload = registry.program_class(registry.for_model(spec)).read(context)
    kind = registry.for_model(spec, workload.task)
    for other_kind in registry.KINDS:
        for axis, error in other_kind.own_axes.items():
            if other_kind is not kind and axis in spec.dims:
                raise BadInput(error)
    return registry.program_class(kind).adapt(workload, context)
