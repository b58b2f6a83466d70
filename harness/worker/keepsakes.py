"""The worker's part in `save`: pack a model's kit beside its reference, and check a saved folder against that."""

import traceback
from pathlib import Path

import torch

from harness.core import scripts
from harness.core.errors import one_line
from harness.data import detections
from harness.handover import kit, packing
from harness.verify import judge
from harness.worker import arrays, gallery, marking
from harness.worker.job import Job
from harness.worker.reference import Reference


def pack(job: Job, reference: Path) -> None:
    """A model that cannot be packed still races."""
    folder = kit.folder_in(reference)
    try:
        workload, layout = job.fresh_workload(), job.layout()
        postprocess = workload.postprocess or (detections.as_found if job.detector_file.exists() else None)
        steps = packing.Steps(gallery.preprocess_of(workload), postprocess, gallery.is_listed(workload))
        packing.pack(folder, workload, steps, layout, classifies=marking.class_scores(layout) is not None)
    except Exception as error:
        traceback.print_exc()
        kit.Kit(refusal=f"its steps cannot be written out ({one_line(error)})").write(folder)


def fault(folder: Path, reference_folder: Path, device: str, threads: int) -> str | None:
    """What is wrong with the saved artefact's answers, as its own runtime.py gives them."""
    reference = Reference.read(reference_folder)
    model = scripts.import_file(folder / "runtime.py", "saved").load(folder, device, threads)
    for index, occasion in enumerate(reference.occasions):
        with torch.no_grad():
            got = dict(zip(reference.paths[index], map(arrays.to_array, model(reference.inputs(index))), strict=True))
        if (finding := judge.worst(reference.answer(index), reference.budgets[index], got)).wrong:
            return finding.reason(occasion)
    return None
