"""Make the workload that a `ModelSpec` names, in the form that its kind of program needs."""

from harness.core.workload import Workload
from harness.models.load_context import LoadContext
from harness.programs import registry


def load(context: LoadContext) -> Workload:
    """Read the model, and adapt it. The kind is chosen again in between, since the model may name its own task."""
    spec = context.spec
    workload = registry.program_class(registry.for_model(spec)).read(context)
    kind = registry.for_model(spec, workload.task)
    return registry.program_class(kind).adapt(workload, context)
