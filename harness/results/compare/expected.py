"""Reads the --expected file of known failures, which has a TOML table for each model and a status for each backend."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from harness.core import toml_file
from harness.core.errors import BadInput
from harness.core.rows import Row

_STATUSES = ("ok", "wrong", "unverified", "built", "failed", "unavailable")


@dataclass(frozen=True)
class Expected:
    """The statuses that the user expects, keyed by model and backend."""

    statuses: dict[tuple[str, str], str] = field(default_factory=dict)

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
    statuses = {}
    for model, table in tables.items():
        if not isinstance(table, dict):
            raise BadInput(f'--expected {name}: {model!r} must be a model\'s table, like [fcos] above tvm = "failed"')
        for backend, status in table.items():
            if status not in _STATUSES:
                value_text = (
                    "a table (quote a name that has a dot)"
                    if isinstance(status, dict)
                    else json.dumps(status, default=str)
                )
                raise BadInput(
                    f"--expected {name}: {model}.{backend} is {value_text}, not one of {', '.join(_STATUSES)}"
                )
            statuses[model, backend] = status
    return Expected(statuses)
