"""A run's folder: run.json, cases.parquet, samples.parquet, logs/ and boxes/."""

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args, get_type_hints

import pyarrow as pa
import pyarrow.parquet as pq

from harness.core import digest
from harness.core.errors import BadInput, one_line
from harness.core.rows import Row, Sample
from harness.store.files import write_atomically

FORMAT_VERSION = 2


def _schema(record: type) -> pa.Schema:
    """Fixed column types, so that a column that holds only nulls has the same type in every run."""
    types = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    columns = [
        (name, types.get((get_args(hint) or [hint])[0], pa.string())) for name, hint in get_type_hints(record).items()
    ]
    return pa.schema(columns, metadata={"format_version": str(FORMAT_VERSION)})


def _write_table(path: Path, record: type, items: Iterable[dict[str, Any]]) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(list(items), schema=_schema(record)), sink, compression="zstd")
    write_atomically(path, sink.getvalue().to_pybytes())


@dataclass
class Run:
    """A stored run. `info` is run.json."""

    folder: Path
    info: dict[str, Any]
    rows: list[Row] = field(default_factory=list)

    @property
    def id(self) -> str:
        return str(self.info["id"])

    def update(self, **info: Any) -> None:
        self.info |= info
        write_atomically(self.folder / "run.json", json.dumps(self.info, indent=1, allow_nan=False) + "\n")

    def put(self, *rows: Row) -> None:
        """Store rows, each in the place of an earlier one of its case."""
        self.rows = list({row.case: row for row in (*self.rows, *rows)}.values())
        items = (asdict(row) | {"options": json.dumps(row.options, sort_keys=True)} for row in self.rows)
        _write_table(self.folder / "cases.parquet", Row, items)

    def put_samples(self, samples: Sequence[Sample], yardstick: Sequence[Sample] = ()) -> None:
        """Store all of the run's samples so far."""
        _write_table(self.folder / "samples.parquet", Sample, (sample._asdict() for sample in samples))
        if yardstick:
            _write_table(self.folder / "yardstick.parquet", Sample, (sample._asdict() for sample in yardstick))

    def put_file(self, row: Row, pattern: str, text: str) -> str:
        """Store a file of this row's, and return its path within the run: `pattern` with the row's name in it."""
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{row.model}-{row.backend}")[:80]
        path = pattern.format(f"{name}-{digest.of(row.case)[:6]}")
        write_atomically(self.folder / path, text)
        return path

    def read_file(self, name: str | None) -> str | None:
        """A file that a row names. A run may come from elsewhere, so nothing outside its folder is read."""
        path = (self.folder / (name or "")).resolve()
        if not path.is_file() or not path.is_relative_to(self.folder.resolve()):
            return None
        return path.read_text(encoding="utf-8", errors="replace")


def create(results: Path, **info: Any) -> Run:
    now = datetime.now(UTC)
    name = f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}"
    run = Run(results / name, {"format_version": FORMAT_VERSION, "id": name, "started": now.isoformat()})
    run.update(finished=False, **info)
    run.put()
    run.put_samples([])
    return run


def _read_info(folder: Path) -> dict[str, Any]:
    info: dict[str, Any] = json.loads((folder / "run.json").read_bytes())
    return info


def _latest(results: Path) -> Path:
    finished = []
    for folder in results.glob("*/"):
        try:
            info = _read_info(folder)
            if info["finished"] and info["kind"] == "run":
                finished.append((info["started"], folder))
        except (OSError, ValueError, KeyError, TypeError):
            continue  # a damaged run must not hide the others
    if not finished:
        raise BadInput(f"no finished run in {results}: make one with 'torchderby run', or give --results")
    return max(finished)[1]


def read(name: str, results: Path) -> Run:
    """The run with this id, in this folder, or the `latest`."""
    folders = [_latest(results)] if name == "latest" else [results / name, Path(name)]
    folder = next((folder for folder in folders if (folder / "run.json").is_file()), None)
    if folder is None:
        raise BadInput(f"unknown run {name!r}: give the id of a run in {results}, a run's folder, or 'latest'")
    try:
        info = _read_info(folder)
        if info["format_version"] > FORMAT_VERSION:
            raise BadInput(f"it has format {info['format_version']}, which needs a newer torchderby")
        if not re.fullmatch(r"[\w-]+", info["id"]):  # it names the report's folder
            raise BadInput(f"{info['id']!r} is not a run's id")
        items = pq.read_table(folder / "cases.parquet").to_pylist()
        return Run(folder, info, [Row(**item | {"options": json.loads(item["options"])}) for item in items])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"cannot read the run in {folder}: {one_line(error)}") from error
