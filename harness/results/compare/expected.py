"""Reads the --expected file, which has a TOML table for each model and an entry for each backend.

An entry is the status of a known failure, or a table that names the run whose result the user accepts.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from harness.core import toml_file
from harness.core.errors import BadInput
from harness.core.rows import Row
from harness.results.run_index import RUN_ID

_STATUSES = ("ok", "wrong", "unverified", "built", "failed", "unavailable")


@dataclass(frozen=True)
class Expected:
    """The statuses that the user expects, and the ids of the runs that they accept, keyed by model and backend."""

    statuses: dict[tuple[str, str], str] = field(default_factory=dict)
    accepted: dict[tuple[str, str], str] = field(default_factory=dict)

    def accepted_between(self, row: Row, old_id: str, new_id: str) -> str | None:
        """Return the run that is accepted for this row, if it came after the old run and not after the new run."""
        run_id = self.accepted.get((row.model, row.backend))
        return run_id if run_id and old_id < run_id <= new_id else None  # An id begins with the run's start time.

    def of(self, row: Row) -> str | None:
        """Return the status that is expected of this row, or None if the row is not listed."""
        return self.statuses.get((row.model, row.backend))

    def warnings(self, rows: Sequence[Row]) -> Iterator[str]:
        """Yield a warning for each entry whose row is missing or has a different status."""
        # An entry can cover several batch sizes, input sizes or precisions, and holds if any of those rows has the
        # expected status. The sort puts such rows last, so that they overwrite the rest.
        actual_statuses = {
            (row.model, row.backend): row.status for row in sorted(rows, key=lambda row: row.status == self.of(row))
        }
        for (model, backend), expected_status in self.statuses.items():
            status = actual_statuses.get((model, backend))
            entry = f"{model} on {backend} is expected to be {expected_status}"
            if status is None:
                yield f"{entry}, but the new run has no such row."
            elif status != expected_status:
                yield f"{entry}, but " + ("has been fixed; remove that entry." if status == "ok" else f"is {status}.")


def read(name: str) -> Expected:
    """Read the file with this name. Raise `BadInput` if an entry is malformed."""
    tables = toml_file.read(name, "--expected")
    expected = Expected()
    for model, table in tables.items():
        if not isinstance(table, dict):
            raise BadInput(f'--expected {name}: {model!r} must be a model\'s table, like [fcos] above tvm = "failed"')
        for backend, entry in table.items():
            place = f"--expected {name}: {model}.{backend}"
            if isinstance(entry, dict) and list(entry) == ["accept"]:
                if not RUN_ID.fullmatch(str(entry["accept"])):
                    raise BadInput(f"{place} accepts {entry['accept']!r}, which is not the id of a run")
                expected.accepted[model, backend] = entry["accept"]
            elif entry in _STATUSES:
                expected.statuses[model, backend] = entry
            else:
                value = (
                    "a table (quote a name that has a dot)"
                    if isinstance(entry, dict)
                    else json.dumps(entry, default=str)
                )
                raise BadInput(f'{place} is {value}, not one of {", ".join(_STATUSES)}, or {{ accept = "RUN" }}')
    return expected


def accepting(rows: Sequence[Row], run_id: str) -> str:
    """Return the text of an --expected file that accepts this run's result for these rows."""
    lines_by_model: dict[str, dict[str, None]] = {}
    for row in rows:
        line = f'{json.dumps(row.backend, ensure_ascii=False)} = {{ accept = "{run_id}" }}'
        lines_by_model.setdefault(row.model, {})[line] = None
    tables = ([f"[{json.dumps(model, ensure_ascii=False)}]", *lines] for model, lines in lines_by_model.items())
    return "\n".join(line for table in tables for line in table)
