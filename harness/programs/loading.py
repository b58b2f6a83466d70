"""Load the workload that a `ModelSpec` names, and adapt it to its kind."""

from harness.core.workload import Workload
from harness.models.load_context import LoadContext
from harness.programs import registry


def load(context: LoadContext) -> Workload:
    """Read the model, and adapt it to its kind.

    The kind is chosen again after reading, as the model may name a task.
    """
    spec = context.spec
    workload = registry.program_class(registry.for_model(spec)).read(context)
    kind = registry.for_model(spec, workload.task)
    return registry.program_class(kind).adapt(workload, context)
