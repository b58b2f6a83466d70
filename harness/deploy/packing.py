"""Write the bundle of a model whose call is one forward pass."""

import json
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import UnsupportedVersion, one_line
from harness.core.job import Job
from harness.core.model_spec import GENERATE
from harness.core.workload import Workload
from harness.deploy.bundle import Bundle, folder_in
from harness.deploy.packer import Packer, bundle_for, main_input, named_inputs, reader_for
from harness.models import inputs
from harness.models.generation import graphs
from harness.models.readers.texts import Texts
from harness.models.restoring import fresh_workload, layout_file, read_layout
from harness.verify.tasks import TASKS, choice
from harness.verify.tasks.task import Task

_SCRIPT = Path(__file__).with_name("run.py.jinja")


def write_bundle(job: Job, packer: Packer, workload: Workload, layout: Any, task: type[Task]) -> Bundle:
    """Write the example, the script and its steps, and return the bundle's index. The module is not written here."""
    packer.write_example(workload)
    named = named_inputs(workload, job.settings.shapes)
    reader, preprocess = reader_for(job, workload)
    reading = None
    if reader:
        packer.add_module(reader.saved_module)
        packer.add_step("preprocess", preprocess)
        reading = reader.saved_code(workload, main_input(named).least, main_input(named).most)
        (packer.folder / "names.json").write_text(json.dumps(list(map(str, workload.names or ())), indent=0))

    answer = choice.for_saved_script(job, task, layout, reader).saved_answer(workload, reader)
    for module in answer.modules:
        packer.add_module(module)
    for name, step in answer.steps.items():
        packer.add_step(name, step)

    output_names = inputs.output_names(workload, layout, taken=[entry.name for entry in named])
    bundle = bundle_for(reader, inputs=named, outputs=output_names)
    packer.write_script(
        _SCRIPT,
        input_names=bundle.input_names,
        reader=reader,
        guessed=reader and reader.is_guessing(workload),
        reading=reading,
        output=packer.output_expression(layout) if answer.needs_output else "",
        answer=answer.code,
    )
    return bundle


@torch.no_grad()
def _write_graph(packer: Packer, graph: graphs.Graph) -> str | None:
    """Write the bundle of the prefill or the step. Return why its module cannot be pickled, or None."""
    workload = graph.workload
    packer.write_example(workload)
    state = workload.module(*workload.inputs)[1:]
    outputs = ["logits", *(f"state{place}" for place in range(len(state)))]
    Bundle(inputs=named_inputs(workload, graph.shapes), outputs=outputs).write(packer.folder)
    return packer.write_module(workload)


def _write_generating(job: Job, packer: Packer, workload: Workload) -> Bundle:
    """Write a bundle for each graph, and a script that decodes with them. Return the index of the whole."""
    if workload.tokenizer is None:
        return Bundle(refusal="it has no tokeniser, so its tokens cannot become text")
    generator = graphs.generator_of(workload)
    packer.add_step("tokenizer", workload.tokenizer)
    takes_text = "input_ids" in generator.names
    reader, preprocess = (Texts, None) if takes_text else reader_for(job, replace(workload, tokenizer=None))
    if reader is None:
        return Bundle(refusal="it has no preprocess or processor, so its input cannot be read from a file")
    if preprocess:
        packer.add_step("preprocess", preprocess)
    packer.add_module(reader.saved_module)
    packer.add_module("harness.core.decoding")
    packer.write_example(workload)

    by_name = graphs.of(workload, job.settings.shapes)
    module_refusals = [_write_graph(Packer(job, packer.folder / name), graph) for name, graph in by_name.items()]

    named = sorted(named_inputs(workload, job.settings.shapes), key=lambda entry: entry.position)
    *prompt, new_tokens = named
    main = main_input(prompt)
    forced = generator.forced(new_tokens.most[1])
    while forced and forced[-1] is None:
        forced.pop()
    packer.write_script(
        Path(__file__).with_name("generate.py.jinja"),
        input_names=[entry.name for entry in prompt],
        reader=reader,
        guessed=reader.is_guessing(workload),
        reading=reader.saved_code(workload, main.least, main.most),
        longest_prompt=main.most[-1] if takes_text else None,
        new_tokens=new_tokens.most[1],
        forced=forced,
        end_tokens=generator.end_tokens(),
    )
    module_refusal = next(filter(None, module_refusals), None)
    return bundle_for(reader, module_refusal=module_refusal, graphs=list(by_name), inputs=named)


def pack(job: Job, reference: Path) -> None:
    """Write the model's bundle beside its reference. A model that cannot be packed is still verified and timed."""
    folder = folder_in(reference)
    try:
        packer, workload = Packer(job, folder), fresh_workload(job)
        if job.program.task == GENERATE:
            bundle = _write_generating(job, packer, workload)
        else:
            task = choice.class_of(job.program.task, TASKS)
            bundle = write_bundle(job, packer, workload, read_layout(layout_file(job)), task)
            bundle = replace(bundle, module_refusal=packer.write_module(workload))
    except UnsupportedVersion:
        raise
    except Exception as error:
        traceback.print_exc()
        bundle = Bundle(refusal=f"its steps cannot be written out ({one_line(error)})")
    bundle.write(folder)
