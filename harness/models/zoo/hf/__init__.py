"""Load a model with Hugging Face's transformers, so that it answers as it does in its own library.

tests/conformance holds each kind of model to that library's answers. Code that comes with a model is never run.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from harness.core.errors import BadInput
from harness.core.model_spec import GENERATE, SPEECH, TRAIN
from harness.core.tensors.thresholds import Thresholds
from harness.core.workload import Workload
from harness.models import zoo
from harness.models.load_context import LoadContext
from harness.models.zoo.hf import heads, images, networks, sentence_transformers, sounds, tokens
from harness.models.zoo.hf.hub import Repository
from harness.models.zoo.hf.sentence_transformers import Steps

_DECODER_TOKENS = 16  # the length of the example input of an encoder-decoder model's decoder


def evaluation(_: Workload) -> Thresholds:
    """Return a score threshold of 0, since papers score DETR and its successors on all of their queries."""
    return {"score": 0.0}


def _with_example(
    repository: Repository, context: LoadContext, network: Any, steps: Steps, accepted: Sequence[str]
) -> Workload:
    """Return the network's workload with its images, tokens or sound. `accepted` names its `forward`'s parameters."""
    main_input = network.main_input_name
    workload = Workload(module=network, inputs=())
    if main_input == "pixel_values" or ("pixel_values" in accepted and hasattr(network.config, "vision_config")):
        workload = images.workload_of(repository, context, network, accepted)
    elif context.spec.size:
        raise BadInput("it does not take images, so --size cannot be set")
    workload = replace(workload, **heads.fields_of(network, steps, context))
    if main_input == "pixel_values":
        return workload
    if main_input == "input_ids":
        workload = tokens.with_tokens(repository, context, workload, steps, accepted)
        example = f"{workload.kwargs[main_input].shape[1]} random tokens"
    elif main_input in heads.SOUND_INPUTS:
        workload = sounds.with_sound(repository, workload, main_input, context.batch, accepted)
        example = f"{sounds.SECONDS} s of noise"
    else:
        raise BadInput(
            f"it takes {main_input!r}, for which no example is known; run it from a FILE.py that gives an example"
        )
    if context.data is None:
        is_one_pass = workload.task != GENERATE and context.spec.task != TRAIN
        context.remarks.append(f"Its input is {example}{', in one forward pass' if is_one_pass else ''}.")
    return workload


def _for_one_pass(workload: Workload, config: Any, batch: int, accepted: Sequence[str]) -> Workload:
    """Return the workload with tokens for its decoder if it has one, and without a cache."""
    kwargs, named_axes = dict(workload.kwargs), dict(workload.axes or {})
    # With a head that classifies or answers, a model such as BART makes its decoder's input from the text.
    if "decoder_input_ids" in accepted and not (workload.task or workload.names):
        named_axes["decoder_input_ids"] = (None, "decoder_length")
        decoder = config.get_text_config(decoder=True)
        kwargs["decoder_input_ids"] = tokens.random_tokens(decoder, batch, _DECODER_TOKENS, "decoder")
    kwargs |= {name: False for name in ("use_cache", "use_mems") if name in accepted}
    return replace(workload, kwargs=kwargs, axes=named_axes)


def _remark_on_raw_outputs(network: Any) -> str:
    remark = f"No task is known for {type(network).__name__}, so a saved folder gives only its raw outputs"
    if not network.can_generate():
        return f"{remark}."
    return f"{remark}; --task {SPEECH if heads.transcribes_by_generating(network) else GENERATE} gives its text."


def load(context: LoadContext) -> Workload:
    repository = Repository.open(context)
    classes = zoo.classes_asked(context)
    config = repository.require(transformers.AutoConfig, "config.json")
    if classes:
        config.num_labels = classes
    steps = sentence_transformers.read(repository, config)
    network, missing = networks.load(repository, config, context, without_head=steps.pooling is not None)
    accepted = list(inspect.signature(network.forward).parameters)
    workload = _with_example(repository, context, network, steps, accepted)
    if workload.task == GENERATE:
        networks.require_fit({"missing": missing}, context)
        return replace(workload, tokenizer=workload.tokenizer or tokens.tokenizer_of(repository))
    workload = _for_one_pass(workload, network.config, context.batch, accepted)
    if missing:
        networks.remove_unread(missing, network, dict(workload.kwargs), context)
    if workload.task == SPEECH:
        tokenizer = tokens.tokenizer_of(repository)
        return replace(workload, task=None) if tokenizer is None else replace(workload, transcribe=tokenizer.decode)
    if list(workload.kwargs) == ["pixel_values"] and network.base_model is network:
        with torch.no_grad():
            workload = replace(workload, **heads.image_embedding(network(**workload.kwargs)))
    if not (context.spec.task or workload.task or workload.names):
        context.remarks.append(_remark_on_raw_outputs(network))
    return workload
