"""How an ONNX file's reference is computed, which inputs it is verified on, and how a difference is confirmed."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from harness.backends.export.graph import feed_of
from harness.core.job import Job
from harness.core.notes import Note
from harness.core.workload import Workload
from harness.models.inputs import example_of
from harness.models.restoring import fresh_workload
from harness.programs.onnx_file.module import graph_of
from harness.verify import judge
from harness.verify.comparators import Call, Comparator
from harness.verify.reference import rounding
from harness.verify.reference.input_set import Candidate, InputSet
from harness.verify.reference.origins import Origin
from harness.verify.reference.reference_calls import InputSample, ModelPair
from harness.verify.tensors import Array

_SETTING_FACTORS = (0.9, 1.1)


class OnnxPair(ModelPair):
    """Computes an ONNX file's reference, and estimates its rounding error by perturbing its weights.

    An ONNX file cannot run in float64, and its operators cannot be intercepted as PyTorch's can.
    """

    eager_name = "ONNX Runtime"

    def __init__(self, job: Job, once: bool = False) -> None:
        super().__init__(job, once)
        self._graph = graph_of(self.eager)
        self._saturates = self._graph.saturates()
        self.in_float64 = False
        # Each new session draws the same numbers, so running the file cannot tell its randomness from a state.
        self.is_random = self._graph.is_random()
        precision = "float32" if self._graph.precision == "fp32" else self._graph.precision
        self.notes["reference"] = Note(f"The reference is ONNX Runtime without optimisations, in {precision}.")

    def origins_on(self, sample: InputSample, varied: Collection[int]) -> Mapping[str, Origin]:
        from harness.programs.onnx_file import origins  # This imports ONNX, which a worker that only times may lack.

        is_float = [not expected.exact for expected in sample.answer.values()]
        of_outputs = origins.of_outputs(self._graph.parsed().graph, varied, is_float)
        return dict(zip(sample.answer, of_outputs, strict=True))

    @cached_property
    def nudged_workload(self) -> Workload:
        """Return the workload with slightly perturbed weights, since integer inputs cannot be perturbed."""
        return replace(self.eager, module=self._graph.nudged())

    @cached_property
    def perturbed_workloads(self) -> list[Workload]:
        seeds = range(rounding.SENSITIVITY_DRAWS)
        return [replace(self.eager, module=self._graph.nudged(self.limits.step, seed)) for seed in seeds]

    def adjust_sensitivity(self, values: Array, sensitivity: Array) -> Array:
        """Allow for the absolute error of a sigmoid or the like, which perturbing the weights does not show."""
        return rounding.with_absolute_error(values, sensitivity) if self._saturates else sensitivity


class OnnxInputs(InputSet):
    patience = 2  # A sample takes seven calls without optimisations, and a file's errors vary little between inputs.

    @staticmethod
    def table_lengths(workload: Workload) -> set[int] | None:
        return graph_of(workload).table_lengths()

    def _with_usual_settings(self, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
        """Keep the inputs that decide the amount of work near the example's values."""
        facts = graph_of(self.workload).facts
        for number, (description, tensors, out_of_range) in enumerate(candidates):
            factor = _SETTING_FACTORS[number % len(_SETTING_FACTORS)]
            named = zip(facts.names, tensors, example_of(self.workload), strict=True)
            usual = [own * factor if name in facts.settings else tensor for name, tensor, own in named]
            yield description, usual, out_of_range

    def generated(self, count: int) -> Iterator[Candidate]:
        return self._with_usual_settings(super().generated(count))

    def untried(self) -> Iterator[Candidate]:
        return self._with_usual_settings(super().untried())

    def problem(self, selected: Sequence[InputSample]) -> str | None:
        facts = graph_of(self.workload).facts
        if facts.guessed_values:
            return (
                f"The file does not say what values {', '.join(facts.guessed_values)} takes, so they were guessed; "
                f"{facts.request_for_data()}."
            )
        return super().problem(selected)


class OnnxComparator(Comparator):
    def doubt_about_reference(self, call: Call) -> str | None:
        """Return why the call may be right after all, or None if ONNX's own evaluator also finds it wrong.

        The reference comes from ONNX Runtime, and a fault in that runtime must not make a backend wrong.
        """
        from harness.backends.export import onnx_values  # This imports ONNX, which only a wrong answer needs.

        model = graph_of(fresh_workload(self.job.in_fp32())).parsed()
        values, failed_node = onnx_values.evaluate(model, feed_of(self.reference.inputs(call.input)), independent=True)
        if failed_node is not None:
            return (
                f"ONNX's own evaluator cannot confirm that, since it fails on {model.graph.node[failed_node].op_type}."
            )
        outputs = zip(self.reference.answer(call.input).items(), model.graph.output, strict=True)
        evaluated = {path: expected.with_values(values[output.name]) for (path, expected), output in outputs}
        if judge.worst(evaluated, self.reference.budgets[call.input], call.outputs).wrong:
            return None
        return (
            "ONNX's own evaluator agrees with this backend, so the fault may be ONNX Runtime's, which is the reference."
        )
