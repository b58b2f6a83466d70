"""Turns a detector's stored boxes into shapes for a page.

A wrong row shows the boxes that differ from the reference. A correct row shows the boxes with the highest scores.
"""

import base64
import json
from dataclasses import dataclass
from typing import NamedTuple

from harness.core import records
from harness.core.rows import Row
from harness.core.verdict import BOX_FAULTS, BoxDrawing, BoxFault, Detection
from harness.results.runs import Run

_SIGNS = {"missing": "−", "extra": "+", "moved": "→", "relabelled": "≠"}  # noqa: RUF001
_LINES_PER_SIDE = 20  # The font's size is the image's longer side over this.
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.8, 1.2  # in units of the font's size


class Shape(NamedTuple):
    """A rectangle on the image, in pixels."""

    css_class: str  # one of `BOX_FAULTS`, or in a correct row "expected" or "detected"
    is_reference: bool  # whether the box is the reference's rather than the backend's
    x: float
    y: float
    width: float
    height: float
    label: str
    tooltip: str


class Label(NamedTuple):
    """The text on a box, at the position of its top left corner."""

    css_class: str
    x: float
    y: float
    text: str


@dataclass(frozen=True)
class Drawing:
    """An image with boxes on it."""

    caption: str
    width: float
    height: float
    jpeg: str | None  # in base64
    shapes: list[Shape]
    faults: list[BoxFault]
    counts: list[tuple[str, str, int]]  # the name, sign and number of each type of fault that occurs

    @property
    def font_size(self) -> float:
        return round(max(self.width, self.height) / _LINES_PER_SIDE, 2)

    @property
    def labels(self) -> list[Label]:
        """Return the labels that have room, each moved down from its box's corner until it covers no other."""
        size = self.font_size
        placed: list[Label] = []
        for shape in (shape for shape in self.shapes if shape.label):
            x = max(0.0, min(shape.x, self.width - size * _CHARACTER_WIDTH * len(shape.label)))
            neighbours = [
                label.y
                for label in placed
                if -len(shape.label) < (x - label.x) / (size * _CHARACTER_WIDTH) < len(label.text)
            ]
            top = max(0.0, min(shape.y, self.height - _LINE_HEIGHT * size))
            heights = (top + line * _LINE_HEIGHT * size for line in range(_LINES_PER_SIDE))
            within_box = (
                y for y in heights if y == top or y + _LINE_HEIGHT * size <= min(shape.y + shape.height, self.height)
            )
            free = (y for y in within_box if all(abs(y - other) >= 0.99 * _LINE_HEIGHT * size for other in neighbours))
            if (y := next(free, None)) is not None:
                placed.append(Label(shape.css_class, round(x, 2), round(y, 2), shape.label))
        return placed


def _shape(css_class: str, is_reference: bool, corners: list[float], label: str, tooltip: str) -> Shape:
    x1, y1, x2, y2 = corners
    x, y, width, height = (round(value, 2) for value in (min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)))
    return Shape(css_class, is_reference, x, y, width, height, label, tooltip)


def _fault_shapes(fault: BoxFault) -> list[Shape]:
    """Return the reference's box and the backend's box, where they exist. A relabelled box is drawn only once."""
    shapes = []
    sign = _SIGNS[fault.kind]
    if fault.wanted and fault.kind != "relabelled":
        shapes.append(_shape(fault.kind, True, fault.wanted, "" if fault.got else sign, str(fault)))
    if fault.got:
        shapes.append(_shape(fault.kind, False, fault.got, sign, str(fault)))
    return shapes


def _detection_shape(detection: Detection, is_reference: bool) -> Shape:
    tooltip = f"class {detection.label}, score {detection.score:.3f}"
    if is_reference:
        return _shape("expected", True, detection.corners, "", f"the reference: {tooltip}")
    return _shape("detected", False, detection.corners, str(detection.label), tooltip)


def drawing(run: Run, row: Row, withhold: bool = False) -> Drawing | None:
    """Return the drawing of the row's boxes, or None if their file is missing or damaged.

    With `withhold`, the image and the name of its file are left out.

    The run may have been copied from someone else, so every value in the file is checked before it reaches a page.
    """
    try:
        stored = records.parse(BoxDrawing, json.loads(run.read_file(row.boxes_file) or ""))
        faults = [fault for fault in stored.faults if fault.kind in BOX_FAULTS]
        shapes = [shape for fault in faults for shape in _fault_shapes(fault)]
        shapes += [_detection_shape(detection, is_reference=False) for detection in stored.got]
        shapes += [_detection_shape(detection, is_reference=True) for detection in stored.wanted]
        size = stored.size or (max(box.x + box.width for box in shapes), max(box.y + box.height for box in shapes))
        jpeg = base64.b64encode(base64.b64decode(stored.jpeg)).decode() if stored.jpeg and not withhold else None
    except (ValueError, TypeError):
        return None
    fault_names = [fault.kind for fault in faults]
    counts = [(name, _SIGNS[name], fault_names.count(name)) for name in BOX_FAULTS if name in fault_names]
    caption = f"{stored.public_input if withhold else stored.input}, image {stored.picture + 1}"
    return Drawing(caption, size[0], size[1], jpeg, shapes, faults, counts)
