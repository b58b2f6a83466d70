"""Write the bundle of a model that generates: one bundle for each graph, and a script that decodes with them."""

from dataclasses import replace
from pathlib import Path

import torch

from harness.core.job import Job
from harness.core.model_spec import GENERATE, SPEECH
from harness.core.workload import Workload
from harness.deploy import saved_example
from harness.deploy.bundle import Bundle
from harness.deploy.packer import Packer, bundle_for, filled_by, main_input, named_inputs, reader_for
from harness.models.readers.texts import Texts
from harness.programs.generation import decoding, graphs
from harness.programs.several_graphs import Graph
from harness.verify import length_probe


@torch.no_grad()
def _write_graph(packer: Packer, graph: Graph) -> str | None:
    """Write the bundle of the prefill or the step. Return why its module cannot be pickled, or None."""
    workload = graph.workload
    packer.write_example(workload)
    state = workload.module(*workload.inputs)[1:]
    outputs = ["logits", *(f"state{index}" for index in range(len(state)))]
    Bundle(inputs=named_inputs(workload, graph.shapes), outputs=outputs).write(packer.folder)
    return packer.write_module(workload)


def write_bundle(job: Job, packer: Packer, workload: Workload) -> Bundle:
    """Write the files of the whole generation, and return their index."""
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
    for module in reader.saved_modules:
        packer.add_module(module)
    packer.add_module(decoding.__name__)

    input_entries = sorted(named_inputs(workload, job.settings.shapes), key=lambda entry: entry.position)
    *prompt, new_tokens = input_entries
    main = main_input(prompt)
    saved = saved_example.for_reader(job, workload, [*filled_by(reader, workload, prompt), new_tokens.position])
    packer.write_example(saved)

    graphs_by_name = graphs.of(saved, job.settings.shapes or [tuple(tuple(entry.shape) for entry in input_entries)])
    module_refusals = [_write_graph(Packer(job, packer.folder / name), graph) for name, graph in graphs_by_name.items()]

    packer.write_script(
        Path(__file__).with_name("run.py.jinja"),
        input_names=[entry.name for entry in prompt],
        reader=reader,
        guessed=reader.is_guessing(workload),
        reading=reader.saved_reading(workload, main.least, main.most, length_probe.for_saved_script(job, reader)),
        longest_prompt=main.most[-1] if takes_text else None,
        new_tokens=new_tokens.most[1],
        rules=generator.rules,
        must_end=job.program.task == SPEECH and job.spec.task != GENERATE,
        end_tokens=generator.end_tokens(),
    )
    module_refusal = next(filter(None, module_refusals), None)
    return bundle_for(
        reader,
        module_refusal=module_refusal,
        graphs=list(graphs_by_name),
        inputs=input_entries,
        excerpts=saved_example.excerpts(workload, saved),
    )
