"""Recipes: the ways in which torchderby sets up a compiler or the exporter.

A recipe lists what torchderby adds to the set-up that the tool's own documentation shows first. The plain recipe adds
nothing, so a failure with it is the tool's own.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

Recipe = tuple[str, ...]

PLAIN: Recipe = ()
PLAIN_NAME = "plain"
TVM_KERNELS = "kernels"  # the addition that gives TVM our CPU kernels
TRACING: Recipe = ("tracing",)  # PyTorch's older ONNX exporter
EXPORT_REPORT = "export.json"  # the file beside an export that holds its `ExportReport`
# In the folder of a traced build, this file holds the `ExportReport` of an export that was made only for its guards.
TRACE_REPORT = "guards.json"


def name_of(recipe: Recipe) -> str:
    """Return the recipe as a row stores it, such as `freezing+cpp_wrapper`."""
    return "+".join(recipe) or PLAIN_NAME


def parse(name: str | None) -> Recipe:
    """Return the recipe that a row names."""
    return PLAIN if name in (None, PLAIN_NAME) else tuple(str(name).split("+"))


def combinations(additions: Sequence[str]) -> list[Recipe]:
    """Return every subset of `additions` as a recipe, from the full set down to the plain recipe.

    Later additions are dropped first: `["a", "b"]` gives `[("a", "b"), ("a",), ("b",), ()]`.
    """
    return [recipe for count in range(len(additions), -1, -1) for recipe in itertools.combinations(additions, count)]


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    """Records how an export was written.

    Attributes:
        recipe: The recipe that wrote the export.
        is_plainest: Whether there is no plainer export to try. If there is, a backend that fails on this export is
            reported as failed only if it also fails on the plain export.
        dropped: A sentence about each recipe that was tried first and failed.
        note: A sentence about the export, to show with the rows that use it.
        conditions: What the export requires of its inputs' shapes, as `scope.admits` reads it.
        graph_conditions: For a model of several graphs, the same for each graph's own inputs, by the graph's name.
    """

    recipe: Recipe
    is_plainest: bool
    dropped: list[str]
    note: str | None = None
    conditions: list[str] = field(default_factory=list)
    graph_conditions: dict[str, list[str]] = field(default_factory=dict)
