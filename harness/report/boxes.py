"""A detector's stored boxes as shapes for the page: those that differ, or for a correct row, the best ones."""

import base64
import json
from dataclasses import dataclass
from typing import NamedTuple

from harness.core import records
from harness.core.rows import Row
from harness.core.verdict import BOX_FAULTS, BoxDrawing, BoxFault, Detection
from harness.results.runs import Run

_SIGNS = {"missing": "−", "extra": "+", "moved": "→", "relabelled": "≠"}  # noqa: RUF001


class Shape(NamedTuple):
    kind: str
    reference: bool  # where the box should be, and not where the backend has it
    x: float
    y: float
    width: float
    height: float
    label: str
    tooltip: str


@dataclass(frozen=True)
class Drawing:
    """`counts` has each kind of fault with its sign and its number."""

    caption: str
    width: float
    height: float
    jpeg: str | None
    shapes: list[Shape]
    faults: list[BoxFault]
    counts: list[tuple[str, str, int]]


def _shape(kind: str, reference: bool, corners: list[float], label: str, tooltip: str) -> Shape:
    x1, y1, x2, y2 = corners
    x, y, width, height = (round(one, 2) for one in (min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)))
    return Shape(kind, reference, x, y, width, height, label, tooltip)


def _fault_shapes(fault: BoxFault) -> list[Shape]:
    shapes, sign = [], _SIGNS[fault.kind]
    if fault.wanted and fault.kind != "relabelled":
        shapes.append(_shape(fault.kind, True, fault.wanted, "" if fault.got else sign, str(fault)))
    if fault.got:
        shapes.append(_shape(fault.kind, False, fault.got, sign, str(fault)))
    return shapes


def _detection_shape(found: Detection, reference: bool) -> Shape:
    tooltip = f"class {found.label}, score {found.score:.3f}"
    if reference:
        return _shape("wanted", True, found.corners, "", f"the reference: {tooltip}")
    return _shape("found", False, found.corners, str(found.label), tooltip)


def drawing(run: Run, row: Row) -> Drawing | None:
    """The file may come from elsewhere, so nothing in it is trusted."""
    try:
        stored = records.parse(BoxDrawing, json.loads(run.read_file(row.boxes_file) or ""))
        faults = [fault for fault in stored.faults if fault.kind in BOX_FAULTS]
        shapes = [shape for fault in faults for shape in _fault_shapes(fault)]
        shapes += [_detection_shape(one, reference=False) for one in stored.got]
        shapes += [_detection_shape(one, reference=True) for one in stored.wanted]
        size = stored.size or (max(one.x + one.width for one in shapes), max(one.y + one.height for one in shapes))
        jpeg = base64.b64encode(base64.b64decode(stored.jpeg)).decode() if stored.jpeg else None
    except (ValueError, TypeError):
        return None
    kinds = [fault.kind for fault in faults]
    counts = [(kind, _SIGNS[kind], kinds.count(kind)) for kind in BOX_FAULTS if kind in kinds]
    return Drawing(f"{stored.input}, picture {stored.picture + 1}", size[0], size[1], jpeg, shapes, faults, counts)
