"""Convert a workload for generation.

Its inputs become the prompt, followed by the new tokens that its steps are fed.
"""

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

_MOST_LOGITS = 100_000_000  # the limit for a call, since the reference stores every input's logits in float64


def _prompt(workload: Workload, network: Any) -> dict[str, Tensor]:
    """Return the workload's inputs that make up the prompt, by name. A mask is added for token ids that lack it."""
    tensors = {name: leaf for name, _, leaf in inputs.arguments_of(workload) if isinstance(leaf, Tensor)}
    main_name = network.main_input_name
    if main_name not in tensors or (main_name != "input_ids" and not network.config.is_encoder_decoder):
        raise BadInput(
            f"to generate, it must be a causal model with input_ids, or an encoder and decoder with {main_name}"
        )
    prompt = {main_name: tensors[main_name]}
    if main_name == "input_ids" or "attention_mask" in tensors:
        prompt["attention_mask"] = tensors.get("attention_mask", torch.ones_like(tensors[main_name])).long()
    return prompt


def generating(workload: Workload, spec: ModelSpec) -> Workload:
    """Return the workload with a `Generator` as its module. The new tokens are random until `prompts` replaces them."""
    network: Any = workload.module
    if not getattr(network, "can_generate", bool)():
        raise BadInput(
            f"--task {GENERATE} needs a model of transformers that can generate, and {type(network).__name__} cannot"
        )
    prompt = _prompt(workload, network)
    config = network.config.get_text_config(decoder=True)
    try:
        generator = (EncoderDecoder if network.config.is_encoder_decoder else Causal)(network, list(prompt))
    except ValueError as error:
        raise BadInput(f"it cannot generate: {error}") from error
    main_input = next(iter(prompt.values()))
    token_count = spec.dims.get(NEW_TOKENS, DEFAULT_NEW_TOKENS)
    # The user's prompts have their own lengths, and any that is too long for the model is left out.
    length = spec.dims.get(axes.LENGTH, 1 if spec.data_path else main_input.shape[1]) if generator.pads_left else 1
    max_positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if max_positions and length + token_count - 1 > max_positions:
        raise BadInput(
            f"it has {max_positions:,} positions, too few for a prompt of {length:,} and {token_count:,} new tokens"
        )
    if (logits := len(main_input) * token_count * config.vocab_size) > _MOST_LOGITS:
        raise BadInput(
            f"{logits:,} logits would be compared for each input, and the limit is {_MOST_LOGITS:,}; "
            "lower --new-tokens or --batch"
        )
    if generator.pads_left and workload.tokenizer is not None:
        workload.tokenizer.padding_side = "left"  # type: ignore[attr-defined]
    random_tokens = torch.from_numpy(
        (noise_of(0, NEW_TOKENS, (len(main_input), token_count)) + 1) / 2 * config.vocab_size
    ).long()
    axis_names = {name: names for name, names in (workload.axes or {}).items() if name in prompt}
    axis_names[NEW_TOKENS] = (None, NEW_TOKENS)
    generator.train(network.training)
    return replace(
        workload,
        module=generator,
        inputs=(),
        kwargs={**prompt, NEW_TOKENS: random_tokens},
        axes=axis_names,
        task=GENERATE,
    )
