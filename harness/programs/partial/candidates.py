"""`Candidate`, the calls of a module that the search tries to compile, and the shapes that its builds must serve."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from harness.core import digest
from harness.core.notes import Note
from harness.core.parts import PartStatus
from harness.programs.partial import swapping
from harness.programs.partial.survey import Site
from harness.programs.partial.swapping import Call, Part, Shapes

_MAX_FIXED_BUILDS = 8  # A backend that needs fixed shapes gets a build for at most this many shapes of a module.


@dataclass(eq=False)
class Attempt:
    """Builds for a candidate's calls: a single build, or one for each shape if the backend needs fixed shapes."""

    parts: list[Part]
    build_s: float = 0.0
    reached_backend: bool = False  # whether the latest of its builds got past its export
    fault: tuple[PartStatus, Note] | None = None
    ratio: float | None = None  # the median of the builds' time over eager's, in the same calls


@dataclass(eq=False)
class Candidate:
    """The calls of one module that have one signature, from callers that stay in PyTorch."""

    module: torch.nn.Module
    sites: list[Site]
    parent: "Candidate | None"
    children: list["Candidate"] = field(default_factory=list)
    examples: dict[Shapes, tuple[Call, Any]] = field(default_factory=dict)  # a call and its output, while it is built
    attempt: Attempt | None = None
    fails_when_plain: bool = False  # whether it, or a caller of it, has its fault with the plain recipe too
    must_be_faster: bool = False  # whether the row has another build to time, should this one be slower than eager
    status: PartStatus | None = None
    reason: Note | None = None

    @property
    def path(self) -> str:
        return self.sites[0].path

    @property
    def signature(self) -> str:
        return self.sites[0].signature

    @property
    def key(self) -> str:
        """Return a name that the candidate has in every worker."""
        return digest.of(self.path, self.signature)[:10]

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @cached_property
    def first_input(self) -> dict[Shapes, int]:
        """Return the first of the model's inputs that leads to each shape. Exporters cannot take empty tensors."""
        pairs = (pair for site in self.sites for pair in site.first_input.items())
        return {shapes: number for shapes, number in pairs if all(map(all, shapes))}

    @cached_property
    def ns(self) -> Counter[Shapes]:
        return sum((site.ns for site in self.sites), Counter())

    @cached_property
    def structure(self) -> str:
        """Return a hash that is equal for candidates that differ only in their weights."""
        return digest.of(swapping.structure_of(self.module), self.signature, sorted(self.first_input))

    def served_ns(self, parts: Sequence[Part]) -> int:
        return sum(ns for shapes, ns in self.ns.items() if any(part.fits(shapes) for part in parts))

    def shape_sets(self, needs_fixed_shapes: bool) -> list[list[Shapes]]:
        """Return the shapes of each build to make. A build is optimised for its first, and the rest span its range."""
        costliest_first = sorted(self.first_input, key=lambda shapes: -self.ns[shapes])
        if needs_fixed_shapes:
            return [[shapes] for shapes in costliest_first[:_MAX_FIXED_BUILDS]]
        lengths = {shapes: [length for shape in shapes for length in shape] for shapes in costliest_first}
        free = [axis for axis, column in enumerate(zip(*lengths.values(), strict=True)) if len(set(column)) > 1]
        # An exporter takes an axis of length 1 in its example to be fixed.
        first = min(costliest_first, key=lambda shapes: sum(lengths[shapes][axis] == 1 for axis in free))
        ends = [end(lengths, key=lambda shapes: lengths[shapes][axis]) for axis in free for end in (min, max)]
        return [list(dict.fromkeys([first, *ends]))]

    def walk(self) -> Iterable["Candidate"]:
        yield self
        for child in self.children:
            yield from child.walk()
