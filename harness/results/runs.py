"""A run's folder: run.json, cases.parquet, samples.parquet, yardstick.parquet, and the files that rows name."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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

_SAMPLES, _CONTROL = "samples.parquet", "yardstick.parquet"


@cache
def _schema(record: type) -> pa.Schema:
    """Fixed column types, so that a column that holds only nulls has the same type in every run."""
    types = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
    columns = [
        (name, types.get((get_args(hint) or [hint])[0], pa.string())) for name, hint in get_type_hints(record).items()
    ]
    return pa.schema(columns, metadata={"format_version": str(FORMAT_VERSION)})


def _packed(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue().to_pybytes())


def to_parquet(record: type, items: Iterable[dict[str, Any]]) -> bytes:
    return _packed(pa.Table.from_pylist(list(items), schema=_schema(record)))


def flat(row: Row) -> dict[str, Any]:
    """A row as a table holds it."""
    return vars(row) | {"options": json.dumps(row.options, sort_keys=True)}


def _name_of(row: Row) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", f"{row.model}-{row.backend}")[:80]
    return f"{name}-{digest.of(row.case, row.platform)[:6]}"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns whatever a missing or damaged file raises into a `BadInput` that names it."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        if isinstance(error, FileNotFoundError):
            cause = "it is missing"
        else:
            cause = str(error) if isinstance(error, BadInput) else f"it is damaged ({one_line(error)})"
        raise BadInput(f"cannot read {path}: {cause}") from error


def _open_table(path: Path) -> pa.Table:
    table = pq.ParquetFile(pa.BufferReader(path.read_bytes())).read(use_threads=False)
    migrations.require_readable(int((table.schema.metadata or {}).get(b"format_version", 1)))
    return table


def _items(table: pa.Table, record: type) -> list[dict[str, Any]]:
    wanted = _schema(record)
    columns = pa.schema([wanted.field(name) for name in table.column_names])
    return list(table.cast(columns).to_pylist())


@dataclass
class Run:
    """A stored run. One that is a part of a run on a cluster has a `platform`."""

    folder: Path
    manifest: Manifest
    rows: list[Row] = field(default_factory=list)
    platform: str | None = None

    @property
    def id(self) -> str:
        return self.manifest.id

    @cached_property
    def parts(self) -> list["Run"]:
        """What ran on each platform, as a run of its own. Only one on a cluster can have several."""
        found = [
            Run(self.folder, manifest, [row for row in self.rows if row.platform == platform], platform)
            for platform, manifest in self.manifest.parts().items()
        ]
        return found if len(found) > 1 else [self]

    def part_of(self, row: Row) -> "Run":
        return next((part for part in self.parts if part.platform == row.platform), self)

    def present_backend(self, row: Row) -> str:
        """The name that this row's backend has now, which in an old run may differ from the stored one."""
        return migrations.present_backend(self.manifest, row)

    def save_manifest(self) -> None:
        write_atomically(self.folder / "run.json", json.dumps(as_json(self.manifest), indent=1, allow_nan=False) + "\n")

    def put(self, *rows: Row) -> None:
        """Store rows, each in the place of an earlier one of its case and platform."""
        self.rows = list({(row.case, row.platform): row for row in (*self.rows, *rows)}.values())
        write_atomically(self.folder / "cases.parquet", to_parquet(Row, map(flat, self.rows)))

    def _replace_samples(self, name: str, samples: Sequence[Sample], rows: Sequence[Row]) -> None:
        path, on_each = self.folder / name, self.manifest.on_each
        table = pa.Table.from_pylist(list(map(Sample._asdict, samples)), schema=_schema(Sample))
        if on_each:  # the same case then runs on several platforms
            table = table.append_column("platform", pa.array([rows[0].platform for _ in samples], pa.string()))
        if rows and path.exists():
            old = _open_table(path)
            if name == _SAMPLES:
                cases = [row.case for row in rows]
            else:  # the yardstick's cases are TITLE/PART
                titles = {row.title for row in rows}
                cases = [case for case in old["case"].unique().to_pylist() if case.rpartition("/")[0] in titles]
            stale = pc.field("case").isin(pa.array(cases, pa.string()))
            if on_each:
                stale &= pc.field("platform") == rows[0].platform
            table = pa.concat_tables([old.filter(~stale), table])
        write_atomically(path, _packed(table))

    def put_samples(self, samples: Sequence[Sample], yardstick: Sequence[Sample] = (), of: Sequence[Row] = ()) -> None:
        """Store all the samples `of` these rows, which share a platform; or without any, all of the run's."""
        self._replace_samples(_SAMPLES, samples, of)
        if yardstick or (self.folder / _CONTROL).exists():
            self._replace_samples(_CONTROL, yardstick, of)

    def forget(self, rows: Sequence[Row]) -> None:
        """Remove rows that share a platform, with their samples and files."""
        if not rows:
            return
        self.rows = [row for row in self.rows if row not in rows]
        self.put()
        self.put_samples([], of=rows)
        for path in (path for row in rows for path in self.folder.glob(f"*/{_name_of(row)}*")):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _samples_in(self, name: str) -> dict[str, list[Sample]]:
        with _reading(self.folder / name):
            table = _open_table(self.folder / name)
            if "platform" in table.column_names:
                if self.platform:
                    table = table.filter(pc.field("platform") == self.platform)
                table = table.drop_columns("platform")
            items = _items(table, Sample)
            if any(None in item.values() for item in items):
                raise ValueError("a sample lacks a value")
            return by_case(Sample(**item) for item in items)

    @cached_property
    def samples(self) -> dict[str, list[Sample]]:
        """By case, read when first asked for."""
        return self._samples_in(_SAMPLES)

    @cached_property
    def control_samples(self) -> dict[str, list[Sample]]:
        return self._samples_in(_CONTROL) if (self.folder / _CONTROL).exists() else {}

    def put_file(self, row: Row, pattern: str, text: str) -> str:
        """Store a file of this row's, and return its path within the run: `pattern` with the row's name in it."""
        path = pattern.format(_name_of(row))
        write_atomically(self.folder / path, text)
        return path

    def put_folder(self, row: Row, pattern: str, folder: Path) -> str:
        """Like `put_file`, for a copy of a folder."""
        path = pattern.format(_name_of(row))
        target = self.folder / path
        partial = target.with_name(f".{target.name}")
        shutil.copytree(folder, partial, ignore=shutil.ignore_patterns("__pycache__")).rename(target)
        return path

    def read_file(self, name: str | None) -> str | None:
        """A file that a row names. A run may come from elsewhere, so nothing outside its folder is read."""
        path = (self.folder / (name or "")).resolve()
        if not path.is_file() or not path.is_relative_to(self.folder.resolve()):
            return None
        return path.read_text(encoding="utf-8", errors="replace")


def store_new(results: Path, manifest: Manifest, files: dict[str, str]) -> Run:
    """Store a run that has no rows yet, with these other files. Its folder gets its name once it can be read."""
    draft = results / f".{manifest.id}"
    run = Run(draft, manifest)
    try:
        run.save_manifest()
        run.put()
        run.put_samples([])
        for file, text in files.items():
            write_atomically(draft / file, text)
        run.folder = draft.rename(results / manifest.id)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return run


def read_manifest(folder: Path) -> Manifest:
    with _reading(folder / "run.json"):
        manifest = migrations.to_manifest(json.loads((folder / "run.json").read_bytes()))
        if not re.fullmatch(r"(?!asv$|history$)[\w-]{1,100}", manifest.id):  # it names the report's folder
            raise BadInput(f"{manifest.id!r} is not a run's id")
        datetime.fromisoformat(manifest.started)
        for part in manifest.parts().values():
            if not re.fullmatch(r"[\w-]{1,250}", part.id):
                raise ValueError(f"{part.id!r} is not a platform's name")
        return manifest


def read(folder: Path) -> Run:
    """Raises `BadInput` for a damaged run or a newer format. Fields that an older format lacks are None."""
    manifest = read_manifest(folder)
    with _reading(folder / "cases.parquet"):
        items = _items(migrations.with_present_columns(_open_table(folder / "cases.parquet")), Row)
        return Run(folder, manifest, [migrations.to_row(manifest, item) for item in items])


def rows_of_frame(frame: Any) -> list[Row]:
    """From a pandas DataFrame, without their options. Columns of the user's own are ignored."""
    known = [name for name in _schema(Row).names if name in frame.columns and name != "options"]
    try:
        return [Row(**item) for item in _items(pa.Table.from_pandas(frame[known], preserve_index=False), Row)]
    except (TypeError, pa.ArrowException) as error:
        raise BadInput(f"this is not a table of torchderby's rows ({one_line(error)})") from error
