"""Write a model's bundle. A kind of workload whose call is not one forward pass replaces `write_bundle`."""

import json
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.errors import UnsupportedVersion, one_line
from harness.core.job import Job
from harness.core.workload import Workload
from harness.deploy import saved_example
from harness.deploy.bundle import Bundle, folder_in
from harness.deploy.packer import Packer, bundle_for, filled_by, main_input, named_inputs, reader_for
from harness.models import inputs
from harness.models.readers.images import Images, ImagesWithoutTorch
from harness.verify import length_probe
from harness.verify.tasks import choice
from harness.verify.tasks.task import Task

_SCRIPT = Path(__file__).with_name("run.py.jinja")


def write_bundle(job: Job, packer: Packer, workload: Workload, layout: Any, task: type[Task]) -> Bundle:
    """Write the example, the script and its steps, and return the bundle's index. The module is not written here."""
    input_entries = named_inputs(workload, job.settings.shapes)
    reader, preprocess = reader_for(job, workload)
    reader = choice.saved_reader(job, task, reader)
    if reader is Images and not job.program.is_detector and (step := ImagesWithoutTorch.step_for(workload, preprocess)):
        reader, preprocess = ImagesWithoutTorch, step
    if reader:
        saved = saved_example.for_reader(job, workload, filled_by(reader, workload, input_entries))
    else:
        saved = saved_example.for_tensors(job, workload)
    packer.write_example(saved)
    reading = None
    if reader:
        for module in reader.saved_modules:
            packer.add_module(module)
        packer.add_step("preprocess", preprocess)
        main = main_input(input_entries)
        reading = reader.saved_reading(workload, main.least, main.most, length_probe.for_saved_script(job, reader))
        (packer.folder / "names.json").write_text(json.dumps(list(map(str, workload.names or ())), indent=0))

    answer = choice.for_saved_script(job, task, layout, reader).saved_answer(workload, reader)
    for module in answer.modules:
        packer.add_module(module)
    for name, step in answer.steps.items():
        packer.add_step(name, step)

    output_names = inputs.output_names(workload, layout, taken=[entry.name for entry in input_entries])
    bundle = bundle_for(
        reader, inputs=input_entries, outputs=output_names, excerpts=saved_example.excerpts(workload, saved)
    )
    packer.write_script(
        _SCRIPT,
        input_names=bundle.input_names,
        reader=reader,
        guessed=reader and reader.is_guessing(workload),
        reading=reading,
        output=packer.output_expression(layout) if answer.needs_output else "",
        answer=answer,
    )
    return bundle


def pack(job: Job, reference: Path, write: Callable[[Packer], Bundle]) -> None:
    """Call `write` to make the model's bundle beside its reference.

    If writing fails, the bundle records the reason. The model can then still be verified, but it cannot be saved.
    """
    folder = folder_in(reference)
    try:
        bundle = write(Packer(job, folder))
    except UnsupportedVersion:
        raise
    except Exception as error:
        traceback.print_exc()
        bundle = Bundle(refusal=f"its steps cannot be written out ({one_line(error)})")
    replace(bundle, program=job.program.kind).write(folder)
