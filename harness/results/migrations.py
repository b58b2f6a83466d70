"""Reads a run of any format as one of the present format. Nothing else needs to know a run's format.

Keys and columns that an older format lacks take their fields' defaults. The rest of what changed is here.
"""

import json
from dataclasses import replace
from typing import Any

from harness.core import recipes, records
from harness.core.errors import BadInput
from harness.core.manifest import FORMAT_VERSION, Manifest
from harness.core.rows import BASELINE, CHANNELS_LAST, Row, variant_of


def require_readable(version: int) -> None:
    if version > FORMAT_VERSION:
        raise BadInput(f"it has format {version}, which needs a newer torchderby; this one reads {FORMAT_VERSION}")


def to_manifest(stored: dict[str, Any]) -> Manifest:
    """Raises `ValueError` if a key is missing or has the wrong type. `format_version` stays as it is stored."""
    require_readable(stored["format_version"])
    for platform in (stored, *(stored.get("cluster") or {}).get("platforms", {}).values()):
        # A package with damaged metadata was stored with null for its version.
        platform["packages"] = {name: version or "" for name, version in platform["packages"].items()}
    manifest = records.parse(Manifest, stored)
    for model in manifest.plan.models:
        model.pictures = model.pictures or model.weights  # before format 3, both were synthetic or neither was
    return manifest


def to_row(manifest: Manifest, stored: dict[str, Any]) -> Row:
    """Read one stored row. Before format 11 there was no `recipe`, and only the note said whose kernels TVM ran."""
    row = Row(**stored | {"options": json.loads(stored["options"])})
    if records_recipes(manifest) or row.device != "cpu" or variant_of(row.backend) not in ("tvm", "tvm:tuned"):
        return row
    is_stock = "it has TVM's own scalar loops" in (row.note or "")
    return replace(row, recipe=recipes.PLAIN_NAME if is_stock else recipes.TVM_KERNELS)


def records_recipes(manifest: Manifest) -> bool:
    return manifest.format_version >= 11


def present_backend(manifest: Manifest, row: Row) -> str:
    """The name that this row's backend has now. In formats 4 to 6, `eager` converted the model to channels last."""
    is_eager = row.backend.partition("@")[0] == BASELINE and "channels_last" not in row.options
    if is_eager and manifest.format_version in (4, 5, 6) and (row.device, row.precision) != ("cuda", "fp32"):
        return row.backend.replace(BASELINE, CHANNELS_LAST, 1)
    return row.backend
