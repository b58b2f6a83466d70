"""The `Program` for an ONNX file. Its export is the file itself, with the inputs renamed as in any other export."""

import tempfile
from pathlib import Path

from harness.backends.export import files
from harness.core.notes import Note
from harness.core.protocol import Export
from harness.core.workload import Workload
from harness.deploy.packer import Packer
from harness.models.load_context import LoadContext
from harness.programs import exporting
from harness.programs.onnx_file import verification
from harness.programs.onnx_file.module import graph_of
from harness.programs.program import PrecisionTrial, Program
from harness.verify.comparators import BY_VALUES

_MESSAGE_CHARACTERS = 160


class OnnxFile(Program):
    model_pair = verification.OnnxPair
    input_set = verification.OnnxInputs
    comparators = {**Program.comparators, BY_VALUES: verification.OnnxComparator}  # noqa: RUF012

    @classmethod
    def read(cls, context: LoadContext) -> Workload:
        # `reading` imports ONNX, which a worker that only times may lack.
        from harness.programs.onnx_file import reading

        return reading.load(context)

    @classmethod
    def adapt(cls, workload: Workload, context: LoadContext) -> Workload:
        """Return the workload unchanged, since its example was made at the right sizes as the file was read."""
        return workload

    def example_failure(self, workload: Workload, error: Exception) -> str:
        """Name what was guessed, if anything was. ONNX Runtime's message ends with its cause, after much else."""
        facts = graph_of(workload).facts
        guesses = [*facts.guessed_sizes, *(f"the values of {name}" for name in facts.guessed_values)]
        if not guesses:
            return super().example_failure(workload, error)
        flags = " or ".join(dict.fromkeys(flag.split()[0] for flag in facts.guessed_sizes))
        cause = " ".join(str(error).split())
        return (
            f"it cannot run made-up inputs, for which torchderby guessed {' and '.join(guesses)}; "
            f"{f'set the sizes that it takes with {flags}, or ' if flags else ''}{facts.request_for_data()}. "
            f"ONNX Runtime's message ends: {cause[-_MESSAGE_CHARACTERS:].partition(' ')[2]}"
        )

    def own_precision(self, workload: Workload) -> str:
        return graph_of(workload).precision

    def try_precision(self, own_precision: str, fp32_weights: list[str]) -> PrecisionTrial:
        precision = self.job.settings.precision
        if precision in ({"fp32", "tf32", "int8"} if own_precision == "fp32" else {"fp32", own_precision}):
            return PrecisionTrial()
        return PrecisionTrial(refusal=Note(f"An ONNX file has its own types, so it cannot be run in {precision}."))

    def wrappers_in_export(self, wrappers: list[str]) -> list[str]:
        return []

    def export(self, workload: Workload, request: Export) -> None:
        graph = graph_of(workload)
        serialised = graph.fixed_for(self.job.settings.shapes or [tuple(tensor.shape for tensor in workload.inputs)])
        if self.job.settings.precision != "int8" or graph.precision == "int8":
            files.path_of(request.form, request.folder).write_bytes(serialised)
            return
        with tempfile.TemporaryDirectory() as float_folder:
            files.path_of(request.form, Path(float_folder)).write_bytes(serialised)
            exporting.quantise(Path(float_folder), request, self.job.settings, self.calibration_calls(workload))

    def pack_module(self, packer: Packer, workload: Workload) -> str | None:
        return "it is an ONNX file"
