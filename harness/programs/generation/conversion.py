"""Turn a workload into one that generates. Its inputs are a prompt, and last the new tokens that its steps are fed."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.core.errors import BadInput
from harness.core.model_spec import DEFAULT_NEW_TOKENS, GENERATE, NEW_TOKENS, ModelSpec
from harness.core.workload import Workload
from harness.data.synthetic import noise_of
from harness.models import axes, inputs
from harness.programs.generation.generators import Causal, EncoderDecoder

_MOST_LOGITS = 100_000_000  # of one call; the reference keeps them in float64 for each input


def _prompt(workload: Workload, network: Any) -> dict[str, Tensor]:
    given = {name: leaf for name, _, leaf in inputs.arguments_of(workload) if isinstance(leaf, Tensor)}
    main = network.main_input_name
    if main not in given or (main != "input_ids" and not network.config.is_encoder_decoder):
        raise BadInput(f"to generate, it must be a causal model with input_ids, or an encoder and decoder with {main}")
    prompt = {main: given[main]}
    if main == "input_ids" or "attention_mask" in given:
        prompt["attention_mask"] = given.get("attention_mask", torch.ones_like(given[main])).long()
    return prompt


def generating(workload: Workload, spec: ModelSpec) -> Workload:
    """The workload as one whose module is a `Generator`. Its new tokens are noise until `prompts` replaces them."""
    network: Any = workload.module
    if not getattr(network, "can_generate", bool)():
        raise BadInput(
            f"--task {GENERATE} needs a model of transformers that can generate, and {type(network).__name__} is none"
        )
    prompt, config = _prompt(workload, network), network.config.get_text_config(decoder=True)
    try:
        generator = (EncoderDecoder if network.config.is_encoder_decoder else Causal)(network, list(prompt))
    except ValueError as error:
        raise BadInput(f"it cannot generate: {error}") from error
    first = next(iter(prompt.values()))
    count = spec.dims.get(NEW_TOKENS, DEFAULT_NEW_TOKENS)
    length = spec.dims.get(axes.LENGTH, first.shape[1]) if generator.pads_left else 1
    most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if most and length + count - 1 > most:
        raise BadInput(f"it has {most:,} positions, too few for a prompt of {length:,} and {count:,} new tokens")
    if (logits := len(first) * count * config.vocab_size) > _MOST_LOGITS:
        raise BadInput(
            f"{logits:,} logits would be compared for each input, and the limit is {_MOST_LOGITS:,}; "
            "lower --new-tokens or --batch"
        )
    if generator.pads_left and workload.tokenizer is not None:
        workload.tokenizer.padding_side = "left"  # type: ignore[attr-defined]
    drawn = torch.from_numpy((noise_of(0, NEW_TOKENS, (len(first), count)) + 1) / 2 * config.vocab_size).long()
    named = {name: own for name, own in (workload.axes or {}).items() if name in prompt}
    named[NEW_TOKENS] = (None, NEW_TOKENS)
    generator.train(network.training)
    return replace(
        workload, module=generator, inputs=(), kwargs={**prompt, NEW_TOKENS: drawn}, axes=named, task=GENERATE
    )
