"""The command `explain --log`, which lists the failures in a log from any program."""

import json
import sys
from dataclasses import asdict

from harness.causes import decoding, reading
from harness.core.errors import BadInput
from harness.core.paths import path_from
from harness.report.cells import printable


def _read(name: str) -> reading.Reading:
    try:
        with sys.stdin.buffer if name == "-" else path_from(name).open("rb") as file:
            return reading.read(decoding.pieces(file, "standard input" if name == "-" else name))
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from error


def explain(as_json: bool, name: str) -> int:
    """Print the findings of the log file `name`, or of standard input for "-". Return the exit status."""
    result = _read(name)
    if as_json:
        print(json.dumps(asdict(result), indent=1))
        return 0
    for finding in result.findings:
        lines = {
            "Log": finding.message[:300],
            "At": finding.place,
            "Why": finding.summary if finding.source else None,
            "Fix": finding.fix,
            "See": finding.source,
        }
        print(
            f"Line {finding.line}: {finding.cause}"
            + (f" ({finding.tool})" if finding.tool not in (None, "any") else "")
        )
        print(*(f"  {label + ':':<5}{printable(text)}" for label, text in lines.items() if text), "", sep="\n")
    count = len(result.findings)
    summary = {0: "No failure was found in this log.", 1: "1 finding."}.get(count, f"{count} findings.")
    print(summary, *result.notes)
    return 0
