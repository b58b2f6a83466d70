"""Find the shapes for which a traced build holds.

A trace keeps the branches that the model's Python took at one shape, and has no guards. `torch.export` takes the same
branches on the same example, and records a guard for each.
"""

import tempfile
import traceback
from pathlib import Path

from harness.core import records
from harness.core.protocol import Export
from harness.core.recipes import TRACE_REPORT
from harness.programs.program import Program


def write(program: Program, build: Path) -> None:
    """Export the model, and keep only the report, in the build's folder.

    If the model cannot be exported, nothing is written, and the sizes that verification draws are the only evidence.
    """
    with tempfile.TemporaryDirectory() as scratch:
        request = Export(job=program.job, folder=Path(scratch), form="exported", dynamic_int8=False)
        try:
            report = program.export(program.workload(), request)
        except Exception:
            traceback.print_exc()
            return
    if report:
        (build / TRACE_REPORT).write_text(records.dumps(report))
