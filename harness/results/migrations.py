"""Converts a stored run of any format to the current format as it is read, so that other code can ignore formats.

A key or a column that an older format lacks takes its field's default. This module handles every other difference.
Each format lacks the following, besides what later formats lack:

- 14: `status_cached`, and a sample's `worker`.
- 13: `forward_ms`, `backward_ms`, `update_ms`, and a model's `revision`.
- 12: `scope`, `error_low`, `error_high`, the four `examples_` counts, `timed_calls_compared`, and a sample's
  `example`.
- 11: `program`, `stands_in_for`, `baseline_label`, `public_reason`, `public_note`, `arguments`, `warning_notes`. They
  are derived as the run is read.
- 10: `recipe`, `export_recipe`, `dropped_recipes`. A `tvm` row on a CPU is read with the `recipe` `kernels` or
  `plain`.
- 9: `first_token_ms`, `tokens_per_s`.
- 8: `dims`, `task`, `metric_change_low`, `metric_change_high`, and the plan's `max_latency_ms`. `examples_per_s` is
  read from `pictures_per_s`, which only rows with a `size` have.
- 7: `device_ms`, `cuda_graph`, `gpu`.
- 5: `platform`, `version`.
- 4: `why`, `fix`, `operator`, `source_line`, `diagnosis`.
- 3: `dynamic`, `end_to_end`, `recompilations`, `host_latency_ms`.
- 2: `heat`, the figures for labels, and the keys that `save` needs.
- 1: `yardstick.parquet`, the models' digests, `graph_breaks`.
"""

import json
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa

from harness.core import recipes, records
from harness.core.errors import BadInput
from harness.core.job import FORWARD
from harness.core.manifest import FORMAT_VERSION, Manifest
from harness.core.parts import PartResult
from harness.core.rows import BASELINE, CHANNELS_LAST, Row, variant_of
from harness.core.scope import Scope
from harness.results import old_wording


def require_readable(version: int) -> None:
    """Raise `BadInput` if this format version is newer than the format that this torchderby reads."""
    if version > FORMAT_VERSION:
        raise BadInput(f"it has format {version}, which needs a newer torchderby; this one reads {FORMAT_VERSION}")


def _add_warning_notes(stored: dict[str, Any]) -> None:
    """Convert the warnings of the run, of its cluster and of each of the cluster's units to notes, in place."""
    cluster = stored.get("cluster")
    for holder in (stored, cluster, *cluster["units"]) if cluster else (stored,):
        notes = (old_wording.warning(text, stored["plan"]["models"]) for text in holder["warnings"])
        holder["warning_notes"] = list(map(asdict, notes))


def to_manifest(stored: dict[str, Any]) -> Manifest:
    """Parse the content of run.json. The manifest keeps the `format_version` that was stored.

    Raise `ValueError` if a key is missing or has the wrong type.
    """
    require_readable(stored["format_version"])
    for platform in (stored, *(stored.get("cluster") or {}).get("platforms", {}).values()):
        # A package with damaged metadata was stored with null for its version.
        platform["packages"] = {name: version or "" for name, version in platform["packages"].items()}
    if stored["format_version"] < 12:
        _add_warning_notes(stored)
    manifest = records.parse(Manifest, stored)
    if manifest.format_version < 12 and manifest.command:
        manifest.arguments = old_wording.arguments(manifest.command)
    for model in manifest.plan.models:
        # Before format 3, the images were synthetic exactly when the weights were.
        model.pictures = model.pictures or model.weights
    return manifest


def with_present_columns(table: pa.Table) -> pa.Table:
    """Rename the old column `pictures_per_s` to `examples_per_s`, or drop it if the table of rows has both."""
    if "pictures_per_s" not in table.column_names:
        return table
    if "examples_per_s" in table.column_names:
        return table.drop_columns("pictures_per_s")
    return table.rename_columns({"pictures_per_s": "examples_per_s"})


def _stands_in_for(case: str) -> str | None:
    """Return the precision for which this case is the fp32 baseline, or None if the case is no such baseline.

    Before format 12, only the case's key recorded that precision.
    """
    last_part = case.rpartition("/")[2]
    return last_part.removeprefix("baseline-for-") if last_part.startswith("baseline-for-") else None


def _program(manifest: Manifest, row: Row) -> str:
    """Infer the kind of workload of a row that was stored before format 12."""
    model = manifest.plan.model(row.title)
    if model and model.kind == "onnx":
        return "onnx-file"
    if row.end_to_end:
        return "end-to-end"
    return "generation" if row.task == "generate" else FORWARD


def _with_fields_of_format_12(manifest: Manifest, row: Row) -> Row:
    """Fill in the fields that format 12 added, from what an older row stored."""
    baseline_label = None
    if row.baseline:
        backend = row.baseline.removeprefix(f"{row.model}/").partition("/")[0]
        baseline_label = f"{backend} in fp32" if _stands_in_for(row.baseline) else backend
    return replace(
        row,
        program=_program(manifest, row),
        stands_in_for=_stands_in_for(row.case),
        baseline_label=baseline_label,
        public_reason=row.reason and old_wording.public_reason(row.status, row.reason),
        public_note=row.note and old_wording.public_note(row.note),
    )


def to_row(manifest: Manifest, stored: dict[str, Any]) -> Row:
    """Return a stored row with the fields of the current format."""
    scope = records.parse(Scope, json.loads(stored["scope"])) if stored.get("scope") else None
    parts = [records.parse(PartResult, part) for part in json.loads(stored.get("parts") or "[]")]
    row = replace(Row(**stored), options=json.loads(stored["options"]), scope=scope, parts=parts or None)
    if manifest.format_version < 12:
        row = _with_fields_of_format_12(manifest, row)
    if records_recipes(manifest) or row.device != "cpu" or variant_of(row.backend) not in ("tvm", "tvm:tuned"):
        return row
    return replace(row, recipe=recipes.PLAIN_NAME if old_wording.has_stock_kernels(row.note) else recipes.TVM_KERNELS)


def records_recipes(manifest: Manifest) -> bool:
    """Return whether the run's format stores each row's recipes."""
    return manifest.format_version >= 11


def present_backend(manifest: Manifest, row: Row) -> str:
    """Return the current name of this row's backend, which may differ from the stored name.

    In formats 4 to 6, `eager` converted the model to channels last, except in fp32 on a GPU. That behaviour belongs to
    the backend that `CHANNELS_LAST` names.
    """
    is_eager = row.backend.partition("@")[0] == BASELINE and "channels_last" not in row.options
    if is_eager and manifest.format_version in (4, 5, 6) and (row.device, row.precision) != ("cuda", "fp32"):
        return row.backend.replace(BASELINE, CHANNELS_LAST, 1)
    return row.backend
