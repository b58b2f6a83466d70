"""Find why agreement with a model's outputs would prove too little, whatever a backend answers."""

from collections.abc import Mapping, Sequence

import numpy as np

from harness.core.notes import Note
from harness.verify import judge
from harness.verify.reference.reference_calls import InputSample, ModelPair
from harness.verify.tensors import ReferenceOutput


def _is_judged(expected: ReferenceOutput) -> bool:
    """Return whether this output is empty, or has a value that is neither NaN nor unspecified."""
    left_out = np.isnan(expected.values) | (False if expected.unspecified is None else expected.unspecified)
    return not expected.values.size or not left_out.all()


def find(
    pair: ModelPair,
    samples: Sequence[InputSample],
    budgets: Sequence[Mapping[str, float]],
    noise: Mapping[str, float],
    tolerance: float | None,
) -> Note | None:
    """Return why agreement with these answers would prove too little, or None."""
    ceiling = max(samples[0].limits.ceiling, tolerance or 0)
    for sample, sample_budgets in zip(samples, budgets, strict=True):
        if loose := next((path for path, budget in sample_budgets.items() if budget > ceiling), None):
            compared = [path for path, budget in sample_budgets.items() if budget <= ceiling]
            rest = f" Only {', '.join(compared[:4])} could be checked." if compared else ""
            if loose in noise:
                return Note(
                    f"Eager disagrees with itself on {loose}, as a random model does, "
                    f"so there is no single right answer.{rest}"
                )
            return sample.description + (
                f", eager itself is so far from the reference on {loose} that agreement would "
                f"prove little; --tolerance sets the allowed error.{rest}"
            )
    if paths := [path for path, expected in samples[0].answer.items() if not _is_judged(expected)]:
        return Note(
            f"On the example, all of {', '.join(paths[:4])} is NaN or unspecified in eager, so it cannot be judged."
        )
    if len(samples) > 1 and not judge.depends_on_input([sample.answer for sample in samples], budgets):
        return Note(
            "Within the allowed error, the output was the same for every valid input, so agreement proves nothing."
        )
    return None
