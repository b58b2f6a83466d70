"""Find why agreement with a model's outputs would prove too little, whatever a backend answers."""

from collections.abc import Mapping, Sequence

import numpy as np

from harness.core.errors import first_few
from harness.core.job import Job
from harness.core.model_spec import ORIGINS_WITH_EXAMPLE, SYNTHETIC
from harness.core.notes import Note
from harness.verify import judge
from harness.verify.reference import dependence, error_growth
from harness.verify.reference.reference_calls import InputSample, ModelPair
from harness.verify.tensors import ReferenceOutput

_MAX_SUGGESTED_OUTPUTS = 8  # the most names that a suggested --outputs spells out


def _is_judged(expected: ReferenceOutput) -> bool:
    """Return whether this output is empty, or has a value that is neither NaN nor unspecified."""
    left_out = np.isnan(expected.values) | (False if expected.unspecified is None else expected.unspecified)
    return not expected.values.size or not left_out.all()


def _remedies(job: Job, weak: Sequence[dependence.WeakOutput]) -> list[str]:
    """Return the options that could let a model with these outputs be verified."""
    spec = job.spec
    remedies = []
    has_weights = any(output.origin.weights for output in weak)
    if has_weights and spec.weights is None and spec.origin in ORIGINS_WITH_EXAMPLE:
        remedies.append(f"if the model is untrained, give --weights {SYNTHETIC}")
    elif not spec.data_path and any(output.origin.from_inputs for output in weak):
        remedies.append("give examples that change it with --data")
    weak_paths = {output.path for output in weak}
    rest = [output.name for output in job.program.outputs if output.counts and output.path not in weak_paths]
    if rest and not job.program.is_detector:  # A detector's post-processing may need the output.
        names = ",".join(rest) if len(rest) <= _MAX_SUGGESTED_OUTPUTS else "NAME,..."
        remedies.append(f"to judge only the other outputs, give --outputs {names}")
    return remedies


def _dependence_problem(job: Job, weak: Sequence[dependence.WeakOutput]) -> Note:
    findings = []
    if same := [output.path for output in weak if output.error_budgets <= 1]:
        verb = "was" if len(same) == 1 else "were"
        findings.append(f"{first_few(same)} {verb} the same for every valid input, within the allowed error")
    if barely := [output for output in weak if output.error_budgets > 1]:
        paths = first_few([output.path for output in barely])
        multiple = max(output.error_budgets for output in barely)
        findings.append(f"{paths} changed by at most {multiple:.2g} times the allowed error from input to input")
    problem = f"Agreement proves too little, since {', and '.join(findings)}"
    return Note("; ".join([problem, *_remedies(job, weak)]) + ".")


def _imprecision_problem(job: Job, pair: ModelPair, samples: Sequence[InputSample], path: str) -> Note:
    """Say on which input eager is furthest from the reference on this output, and which operator causes that."""
    # A sample's own error budget may come from a nudged input, so the samples are ranked without those.
    sample = max(samples, key=lambda sample: judge.budgets_for([(sample.answer, sample.eager)]).get(path, 0))
    operator = None
    if job.judged_precision == "fp32":
        tensors = [tensor.to(job.settings.device, copy=True) for tensor in sample.inputs]
        operator = error_growth.operator_behind(path, pair.eager, tensors)
    cause = f", and its error grows most in the operator {operator}" if operator else ""
    data = "" if job.spec.data_path else "real inputs from --data may do better, and "
    return sample.description + (
        f", {pair.eager_name} itself is so far from the reference on {path} that agreement would prove little{cause}; "
        f"{data}--tolerance sets the allowed error."
    )


def find(
    job: Job,
    pair: ModelPair,
    samples: Sequence[InputSample],
    budgets: Sequence[Mapping[str, float]],
    noise: Mapping[str, float],
    tolerance: float | None,
    weak: Sequence[dependence.WeakOutput],
) -> Note | None:
    """Return why agreement with these answers would prove too little, or None."""
    ceiling = max(samples[0].limits.ceiling, tolerance or 0)
    for sample_budgets in budgets:
        if loose := next((path for path, budget in sample_budgets.items() if budget > ceiling), None):
            compared = [path for path, budget in sample_budgets.items() if budget <= ceiling]
            rest = f" Only {', '.join(compared[:4])} could be checked." if compared else ""
            if loose in noise:
                return Note(
                    f"The model disagrees with itself on {loose}, as a random model does, "
                    f"so there is no single right answer.{rest}"
                )
            return _imprecision_problem(job, pair, samples, loose) + rest
    if paths := [path for path, expected in samples[0].answer.items() if not _is_judged(expected)]:
        return Note(
            f"On the example, all of {', '.join(paths[:4])} is NaN or unspecified in {pair.eager_name}, "
            "so it cannot be judged."
        )
    return _dependence_problem(job, weak) if weak else None
