"""Introduce a model to the user's pictures and labels, before anything is built."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.core import digest, trees
from harness.core.errors import BadInput
from harness.core.workload import Workload
from harness.data import albums, labels
from harness.sources import script
from harness.worker import gallery, marking
from harness.worker.gallery import Gallery
from harness.worker.job import Job

_MOST_LISTED = 20


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _name(workload: Workload, label: int) -> str:
    names = workload.names or ()
    return (
        names[label].partition(",")[0] if 0 <= label < len(names) and names[label] != str(label) else f"class {label}"
    )


@dataclass
class Viewing:
    job: Job
    remarks: list[str]
    warnings: list[str] = field(default_factory=list)
    labelled_calls: int = 0

    def __post_init__(self) -> None:
        spec = self.job.spec
        self._album = albums.read(Path(str(spec.images)))
        self._labels = labels.read(Path(spec.labels), self._album) if spec.labels else None
        files = ((name, (self._album.folder / name).read_bytes()) for name in self._album.sizes)
        self._hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files}
        self._store()
        if strays := [name for name in self._album.strays if str(self._album.folder / name) != spec.labels]:
            self.warnings.append(f"skipped what is no JPEG, PNG or WebP picture: {_some(strays, _MOST_LISTED)}.")

    def _store(self, **more: Any) -> None:
        """Every other picture calibrates int8, and its copies with it. The rest, the first among them, are held out."""
        distinct = list(dict.fromkeys(self._hashes.values()))
        calibrating = set(distinct[1::2] or distinct)
        album = {
            "pictures": list(self._hashes),
            "calibration": [name for name, content in self._hashes.items() if content in calibrating],
            "held_out": [name for name, content in self._hashes.items() if content not in calibrating],
        }
        self.job.album_file.write_text(json.dumps(album | more))

    def digest(self) -> str:
        """Of the pictures and their labels."""
        return digest.of(self._hashes, self.job.album_file.read_text())

    def with_pictures(self, workload: Workload) -> Workload:
        """The first pictures become its example."""
        remedy = "return a Workload with a preprocess function from a FILE.py"
        if gallery.preprocess_of(workload) is None:
            raise BadInput(f"its first input is no batch or list of RGB pictures; for --images, {remedy}")
        if workload.preprocess is None and self._labels:
            raise BadInput(f"its preprocessing is not known, so a figure for --labels would mislead; {remedy}")
        if workload.preprocess is None:
            self.remarks.append(
                "Its preprocessing is not known, so pictures were stretched to fit, as RGB from 0 to 1."
            )
        self._gallery = Gallery.open(self.job, workload)
        self._first = self._gallery.groups(self._gallery.names)[0]
        try:
            self._batch = self._gallery.batch(self._first)
        except Exception as error:
            raise BadInput(f"its preprocess fails on {self._first[0]}: {script.blamed(error)}") from error
        inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), self._batch.tensors)
        return replace(workload, inputs=inputs, kwargs=kwargs)

    def describe(self, workload: Workload, output: Any, detector: bool) -> None:
        """What eager sees in the first picture, which shows at a glance whether the weights and steps are right."""
        seen = None
        if detector:
            found = Counter(next(marking.found_in(workload, output, self._batch))["labels"].tolist()).most_common()
            seen = _some([f"{count} × {_name(workload, int(label))}" for label, count in found], 6) or "nothing"
        elif workload.names and (scores := marking.class_scores(output)) is not None:
            seen = _name(workload, int(scores[0].argmax()))
        if seen:
            self.remarks.append(
                f"In {self._first[0]}, the first of {len(self._album.sizes):,} pictures, eager finds {seen}."
            )

    def match_labels(self, workload: Workload, output: Any, detector: bool) -> None:
        if (given := self._labels) is None:
            return
        if given.boxes:
            if not detector:
                raise BadInput(
                    f"{given.file} holds boxes, and this model gives none; a classifier takes a folder per class"
                )
            categories, rule = labels.categories_of_classes(given, workload.names)
            self._store(truth=given.truth, categories=categories, all_categories=list(given.categories))
        else:
            if detector or (scores := marking.class_scores(output)) is None:
                raise BadInput(
                    f"{given.file} has a folder per class, and this is no classifier; a detector takes COCO's JSON"
                )
            classes, rule = labels.classes_of_folders(given, workload.names or list(map(str, range(scores.shape[1]))))
            self._store(truth={name: classes[folder] for name, folder in given.truth.items()})
        self.labelled_calls = len(self._gallery.groups(list(given.truth)))
        self.remarks.append(f"{len(given.truth):,} pictures have labels, matched to its classes by {rule}.")
        if bare := [name for name in self._album.sizes if name not in given.truth]:
            self.warnings.append(f"pictures without labels are left out of the figure: {_some(bare, 3)}.")
        if given.absent:
            self.warnings.append(
                f"labelled pictures that are not in the folder are left out: {_some(given.absent, 3)}."
            )
