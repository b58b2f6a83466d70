"""Reads and writes a run's folder.

The folder holds run.json, cases.parquet, samples.parquet, the control workload's samples in yardstick.parquet, and the
files that rows refer to, such as logs.
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args, get_type_hints

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from harness.core import digest
from harness.core.errors import BadInput, one_line
from harness.core.manifest import FORMAT_VERSION, Manifest, as_json
from harness.core.rows import Row, Sample, by_case
from harness.results import migrations
from harness.results.files import write_atomically

_SAMPLES_FILE, _CONTROL_FILE = "samples.parquet", "yardstick.parquet"


@cache
def _schema(record: type) -> pa.Schema:
    """Return the Arrow schema for `Row` or `Sample`.

    The types come from the annotations, so that a column that holds only nulls has the same type in every run.
    """
    types = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    columns = [
        (name, types.get((get_args(hint) or [hint])[0], pa.string())) for name, hint in get_type_hints(record).items()
    ]
    return pa.schema(columns, metadata={"format_version": str(FORMAT_VERSION)})


def _parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return bytes(sink.getvalue().to_pybytes())


def to_parquet(record: type, items: Iterable[dict[str, Any]]) -> bytes:
    """Return the bytes of a Parquet file that holds these items, with a column for each field of the class `record`."""
    return _parquet_bytes(pa.Table.from_pylist(list(items), schema=_schema(record)))


def flat(row: Row) -> dict[str, Any]:
    """Return the row's fields as a table stores them, with the options, the scope and the parts as JSON."""
    scope = row.scope and json.dumps(asdict(row.scope))
    parts = row.parts and json.dumps(list(map(asdict, row.parts)))
    return vars(row) | {"options": json.dumps(row.options, sort_keys=True), "scope": scope, "parts": parts}


def _file_stem(row: Row) -> str:
    """Return the stem of the names of this row's files. A hash of the case and the platform makes the stem unique."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{row.model}-{row.backend}")[:80]
    return f"{name}-{digest.of(row.case, row.platform)[:6]}"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Convert any error from reading a missing or damaged file into a `BadInput` that names the file."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        if isinstance(error, FileNotFoundError):
            cause = "it is missing"
        else:
            cause = str(error) if isinstance(error, BadInput) else f"it is damaged ({one_line(error)})"
        raise BadInput(f"cannot read {path}: {cause}") from error


def _open_table(path: Path) -> pa.Table:
    """Read a Parquet file. Raise `BadInput` if its format is too new, and `OSError` if a checksum is wrong."""
    table = pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True).read(use_threads=False)
    migrations.require_readable(int((table.schema.metadata or {}).get(b"format_version", 1)))
    return table


def _items(table: pa.Table, record: type) -> list[dict[str, Any]]:
    """Return the table's rows as dictionaries, with each column cast to the type of its field in the class `record`."""
    schema = _schema(record)
    columns = pa.schema([schema.field(name) for name in table.column_names])
    return list(table.cast(columns).to_pylist())


@dataclass
class Run:
    """A stored run, or the part of a run on a cluster that ran on one platform."""

    folder: Path
    manifest: Manifest
    rows: list[Row] = field(default_factory=list)
    platform: str | None = None  # set only in a part of a run
    # The cases whose rows have another `case` than the stored one, as in a public copy. Samples are renamed too.
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.manifest.id

    @cached_property
    def parts(self) -> list["Run"]:
        """Return a run for each platform, or just this run if it used one platform. Only a cluster has several."""
        platform_runs = [
            Run(self.folder, manifest, [row for row in self.rows if row.platform == platform], platform, self.renamed)
            for platform, manifest in self.manifest.parts().items()
        ]
        return platform_runs if len(platform_runs) > 1 else [self]

    def part_of(self, row: Row) -> "Run":
        """Return the part of the run that holds this row."""
        return next((part for part in self.parts if part.platform == row.platform), self)

    def present_backend(self, row: Row) -> str:
        """Return the current name of this row's backend, which in an old run may differ from the stored name."""
        return migrations.present_backend(self.manifest, row)

    def save_manifest(self) -> None:
        write_atomically(self.folder / "run.json", json.dumps(as_json(self.manifest), indent=1, allow_nan=False) + "\n")

    def put(self, *rows: Row) -> None:
        """Store these rows. Each row replaces any stored row with the same case and platform."""
        self.rows = list({(row.case, row.platform): row for row in (*self.rows, *rows)}.values())
        write_atomically(self.folder / "cases.parquet", to_parquet(Row, map(flat, self.rows)))

    def _replace_samples(self, name: str, samples: Sequence[Sample], rows: Sequence[Row]) -> None:
        """Write the samples to the file `name`, replacing those of `rows`, or all samples if `rows` is empty."""
        path = self.folder / name
        on_each = self.manifest.on_each
        table = pa.Table.from_pylist(list(map(Sample._asdict, samples)), schema=_schema(Sample))
        if on_each:  # The same case runs on several platforms, so each sample records its platform.
            table = table.append_column("platform", pa.array([rows[0].platform for _ in samples], pa.string()))
        if rows and path.exists():
            stored = _open_table(path)
            if name == _SAMPLES_FILE:
                cases = [row.case for row in rows]
            else:  # The control workload's cases are named TITLE/PART.
                titles = {row.title for row in rows}
                cases = [case for case in stored["case"].unique().to_pylist() if case.rpartition("/")[0] in titles]
            stale = pc.field("case").isin(pa.array(cases, pa.string()))
            if on_each:
                stale &= pc.field("platform") == rows[0].platform
            table = pa.concat_tables([stored.filter(~stale), table])
        write_atomically(path, _parquet_bytes(table))

    def put_samples(self, samples: Sequence[Sample], control: Sequence[Sample] = (), of: Sequence[Row] = ()) -> None:
        """Store the samples of the rows in `of` and of their control workload, replacing any that were stored before.

        The rows must share a platform. If `of` is empty, these samples replace all of the run's samples.
        """
        self._replace_samples(_SAMPLES_FILE, samples, of)
        if control or (self.folder / _CONTROL_FILE).exists():
            self._replace_samples(_CONTROL_FILE, control, of)

    def forget(self, rows: Sequence[Row]) -> None:
        """Remove these rows from the run, with their samples and their files. The rows must share a platform."""
        if not rows:
            return
        self.rows = [row for row in self.rows if row not in rows]
        self.put()
        self.put_samples([], of=rows)
        for path in (path for row in rows for path in self.folder.glob(f"*/{_file_stem(row)}*")):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _sample_table(self, name: str) -> pa.Table:
        """Read the file of samples with this name, and rename its cases as the rows were renamed."""
        table = _open_table(self.folder / name)
        if not self.renamed:
            return table
        cases = pa.array([self.renamed.get(case, case) for case in table["case"].to_pylist()], pa.string())
        return table.set_column(table.column_names.index("case"), "case", cases)

    def _samples_in(self, name: str) -> dict[str, list[Sample]]:
        """Read the samples in the file `name`, keyed by case. A part of a run reads only its platform's samples."""
        with _reading(self.folder / name):
            table = self._sample_table(name)
            if "platform" in table.column_names:
                if self.platform:
                    table = table.filter(pc.field("platform") == self.platform)
                table = table.drop_columns("platform")
            items = _items(table, Sample)
            required = [name for name in table.column_names if name not in Sample._field_defaults]
            if any(table[name].null_count for name in required):
                raise ValueError("a sample lacks a value")
            return by_case(Sample(**item) for item in items)

    @cached_property
    def samples(self) -> dict[str, list[Sample]]:
        """Return the timed calls of each case. The file is read on first use."""
        return self._samples_in(_SAMPLES_FILE)

    @cached_property
    def control_samples(self) -> dict[str, list[Sample]]:
        """Return the timed calls of the control workload, keyed by "TITLE/PART". The file is read on first use."""
        return self._samples_in(_CONTROL_FILE) if (self.folder / _CONTROL_FILE).exists() else {}

    def read_samples(self) -> None:
        """Read all the samples now, so that a damaged file raises `BadInput` here and not at its first use."""
        _ = [(part.samples, part.control_samples) for part in self.parts]

    def store_copy(self, results: Path, files: Mapping[str, str]) -> None:
        """Store the run as this object has it in another results folder, with only these further files."""
        with _new_folder(results, self.id) as draft:
            copy = Run(draft, self.manifest)
            copy.save_manifest()
            copy.put(*self.rows)
            for name in (name for name in (_SAMPLES_FILE, _CONTROL_FILE) if (self.folder / name).exists()):
                with _reading(self.folder / name):
                    table = self._sample_table(name)
                write_atomically(draft / name, _parquet_bytes(table))
            for name, text in files.items():
                write_atomically(draft / name, text)

    def put_file(self, row: Row, pattern: str, text: str) -> str:
        """Store a text file for this row, and return its path within the run's folder.

        The path is `pattern` with the stem of the row's file names in place of "{}".
        """
        path = pattern.format(_file_stem(row))
        write_atomically(self.folder / path, text)
        return path

    def put_folder(self, row: Row, pattern: str, folder: Path) -> str:
        """Store a copy of a folder for this row, and return its path within the run, as `put_file` does."""
        path = pattern.format(_file_stem(row))
        target = self.folder / path
        partial = target.with_name(f".{target.name}")
        shutil.copytree(folder, partial, ignore=shutil.ignore_patterns("__pycache__")).rename(target)
        return path

    def read_file(self, name: str | None) -> str | None:
        """Return the text of a file that a row refers to, or None if the run has no such file.

        A run may have been copied from an untrusted source, so nothing outside its folder is read.
        """
        path = (self.folder / (name or "")).resolve()
        if not path.is_file() or not path.is_relative_to(self.folder.resolve()):
            return None
        return path.read_text(encoding="utf-8", errors="replace")


@contextmanager
def _new_folder(results: Path, run_id: str) -> Iterator[Path]:
    """Yield a hidden folder to write a run into, and then rename it, so that no reader sees an incomplete run."""
    draft = results / f".{run_id}"
    try:
        yield draft
        draft.rename(results / run_id)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def store_new(results: Path, manifest: Manifest, files: dict[str, str]) -> Run:
    """Create the folder of a run that has no rows yet. `files` holds the text of any further files, keyed by name."""
    with _new_folder(results, manifest.id) as draft:
        run = Run(draft, manifest)
        run.save_manifest()
        run.put()
        run.put_samples([])
        for file, text in files.items():
            write_atomically(draft / file, text)
    return Run(results / manifest.id, manifest)


def read_manifest(folder: Path) -> Manifest:
    """Read the run.json in this folder. Raise `BadInput` if the file is missing, is damaged or has a newer format."""
    with _reading(folder / "run.json"):
        manifest = migrations.to_manifest(json.loads((folder / "run.json").read_bytes()))
        # The id becomes the name of a folder in reports/, where "asv" and "history" are taken.
        if not re.fullmatch(r"(?!asv$|history$)[\w-]{1,100}", manifest.id):
            raise BadInput(f"{manifest.id!r} is not a run's id")
        datetime.fromisoformat(manifest.started)  # This raises ValueError if the time is malformed.
        for part in manifest.parts().values():
            if not re.fullmatch(r"[\w-]{1,250}", part.id):
                raise ValueError(f"{part.id!r} is not a platform's name")
        return manifest


def read(folder: Path) -> Run:
    """Read the run in this folder. Raise `BadInput` if the run is damaged or has a newer format."""
    manifest = read_manifest(folder)
    with _reading(folder / "cases.parquet"):
        items = _items(migrations.with_present_columns(_open_table(folder / "cases.parquet")), Row)
        return Run(folder, manifest, [migrations.to_row(manifest, item) for item in items])


def rows_of_frame(frame: Any) -> list[Row]:
    """Convert a pandas DataFrame to rows. The columns that hold JSON, and any that the user added, are ignored."""
    columns = [
        name for name in _schema(Row).names if name in frame.columns and name not in ("options", "scope", "parts")
    ]
    try:
        return [Row(**item) for item in _items(pa.Table.from_pandas(frame[columns], preserve_index=False), Row)]
    except (TypeError, pa.ArrowException) as error:
        raise BadInput(f"this is not a table of torchderby's rows ({one_line(error)})") from error
