"""Say in a verdict how the outputs of the user's own ONNX file differ from the outputs that count."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.errors import first_few
from harness.core.job import OutputInfo
from harness.core.notes import Note
from harness.core.protocol import FileFit
from harness.core.verdict import Verdict


def qualified(verdict: Verdict, fit: FileFit | None, outputs: Sequence[OutputInfo]) -> Verdict:
    """Return the verdict on a file's outputs as a verdict on the file. A file that lacks an output is never `ok`."""
    if fit is None:
        return verdict
    verdict = replace(verdict, notes=list(verdict.notes))
    if fit.renamed_outputs and len(outputs) > 1:
        pairs = first_few([f"{in_file} with {in_model}" for in_file, in_model in fit.renamed_outputs.items()])
        verdict.notes.append(Note(f"The file's outputs were paired with the model's by shape and order: {pairs}."))
    if fit.missing_outputs:
        present = ",".join(
            output.name for output in outputs if output.counts and output.name not in fit.missing_outputs
        )
        lack = f"The file lacks the model's {first_few(fit.missing_outputs)}"
        if verdict.status == "ok":
            verdict.status = "unverified"
            verdict.set_reason(f"{lack}, and is right on the rest; if only those count, give --outputs {present}.")
        else:
            verdict.notes.append(Note(f"{lack}."))
    return verdict
