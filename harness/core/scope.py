"""`Scope`, the inputs and outputs for which a row's status holds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.core import records, shape_conditions
from harness.core.backend import Shapes
from harness.core.recipes import EXPORT_REPORT, TRACE_REPORT, ExportReport


@dataclass(frozen=True)
class InputRange:
    """An input's name and type, and the shortest and the longest that each of its axes may be."""

    name: str
    dtype: str
    least: list[int]
    most: list[int]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What a build was verified for. A row stores its scope, and a saved folder refuses any call outside it."""

    inputs: list[InputRange]  # in the order in which an artefact takes them
    conditions: list[str] = field(default_factory=list)  # what the export further requires of the inputs' shapes
    graph_conditions: dict[str, list[str]] = field(default_factory=dict)  # the same for each of several graphs, by name
    fixed: dict[str, str] = field(default_factory=dict)  # each argument that is not a tensor, with its only value
    outputs: list[str] = field(default_factory=list)  # the names of the outputs that count
    dropped_outputs: list[str] = field(default_factory=list)  # the names of the model's other outputs


def admits(conditions: Sequence[str], shapes: Shapes) -> bool:
    """Return whether a call with these input shapes meets an export's conditions."""
    return all(shape_conditions.holds(condition, shapes) for condition in conditions)


def guards_in(export: Path | None, build: Path | None) -> ExportReport | None:
    """Return the report that has a build's conditions, given the folders of its export and of the build itself."""
    for file in (export and export / EXPORT_REPORT, build and build / TRACE_REPORT):
        if file and file.exists():
            return records.parse(ExportReport, json.loads(file.read_bytes()))
    return None
