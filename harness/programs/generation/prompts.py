"""Make test inputs for generation that resemble what the model gets in real use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.model_spec import NEW_TOKENS
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models import inputs, script
from harness.programs.generation import graphs
from harness.verify.reference.input_set import Candidate, InputSet
from harness.verify.reference.reference_calls import ModelPair
from harness.verify.reference.test_inputs import IndexLimits


def padded_as_usual(workload: Workload, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the inputs with the mask's padding on the side that the model expects: the left, if it is causal."""
    generator = graphs.generator_of(workload)
    return [
        tensor.sort(descending=not generator.pads_left).values if name == "attention_mask" else tensor
        for name, tensor in zip([*generator.names, NEW_TOKENS], tensors, strict=True)
    ]


def continued(workload: Workload, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the inputs with their new tokens replaced by those that the model itself generates for the prompt."""
    return [*tensors[:-1], graphs.run(workload, tensors)[0]]


def with_own_tokens(workload: Workload) -> Workload:
    """Return the workload with its example's new tokens replaced by those that the model itself generates."""
    if graphs.generator_of(workload).pads_left and not workload.kwargs["attention_mask"][:, -1].all():
        raise BadInput("each of its prompts must end in a token; pad them on the left")
    try:
        tensors = continued(workload, inputs.example_of(workload))
    except Exception as error:
        raise BadInput(f"it cannot generate with a cache of keys and values: {script.describe_error(error)}") from error
    return replace(workload, kwargs=trees.with_tensors(workload.kwargs, tensors))


class Prompts(InputSet):
    """Test inputs whose new tokens are those that the model itself generates for the prompt."""

    def __init__(self, job: Job, pair: ModelPair, count: int, limits: list[IndexLimits]) -> None:
        # A model computes positions from the mask, so the mask's values look like indices into a table of positions.
        # Drop the limits that were inferred for it, so that generated masks hold only 0 and 1.
        names = inputs.input_names(pair.eager)
        limits = [{} if name == "attention_mask" else limit for name, limit in zip(names, limits, strict=True)]
        super().__init__(job, pair, count, limits)

    @staticmethod
    def completed(workload: Workload, tensors: Sequence[Tensor]) -> list[Tensor]:
        return continued(workload, padded_as_usual(workload, tensors))

    def candidates(self, count: int) -> Iterator[Candidate]:
        """Yield the user's prompts, and then generated prompts. At int8, yield only the user's, if there are any.

        Every second generated input keeps its random new tokens, since a model may continue all random prompts alike.
        """
        only_user_data = self.job.settings.precision == "int8" and self.job.program.has_dataset
        for description, tensors, _ in self.from_user_data(count - 1 if only_user_data else (count - 1) // 2):
            yield description, continued(self.workload, tensors), False
        if only_user_data:
            return
        for number, (description, tensors, out_of_range) in enumerate(self.generated(count)):
            padded = padded_as_usual(self.workload, tensors)
            yield description, continued(self.workload, padded) if number % 2 else padded, out_of_range
