"""Convert a workload for generation.

Its inputs become the prompt, followed by the new tokens that its steps are fed.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.core.errors import BadInput
from harness.core.model_spec import DEFAULT_NEW_TOKENS, GENERATE, NEW_TOKENS
from harness.core.workload import Workload
from harness.data import sounds
from harness.data.synthetic import noise_of
from harness.models import axes, inputs
from harness.models.load_context import LoadContext
from harness.programs.generation import token_rules
from harness.programs.generation.generators import Causal, EncoderDecoder

_MOST_LOGITS = 100_000_000  # the limit for a call, since the reference stores every input's logits in float64
# English speech takes about 3.5 of Whisper's tokens a second. The rest is room for fast speakers and other languages.
_TOKENS_PER_SECOND = 6
_TOKENS_WITHOUT_SPEECH = 8  # for the tokens that start and end a transcript
_LONGEST_SPEECH_S = 30  # for a model that does not say how long a sound it takes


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


def _token_count(workload: Workload, context: LoadContext, max_positions: int | None) -> int:
    """Return the number of new tokens. Unless the user sets it, speech gets enough for the longest recording."""
    if NEW_TOKENS in context.spec.dims or workload.processor is None:
        return context.spec.dims.get(NEW_TOKENS, DEFAULT_NEW_TOKENS)
    seconds = getattr(workload.processor, "chunk_length", _LONGEST_SPEECH_S)
    if (data := context.data) and data.modality == "sounds":
        seconds = min(seconds, max(sounds.seconds(data.folder / file) for file in data.files))
    count = min(_TOKENS_WITHOUT_SPEECH + math.ceil(_TOKENS_PER_SECOND * seconds), max_positions or math.inf)
    context.remarks.append(
        f"Each call makes {count} tokens, for up to {seconds:.3g} s of speech; --new-tokens sets that."
    )
    return int(count)


def generating(workload: Workload, context: LoadContext) -> Workload:
    """Return the workload with a `Generator` as its module. The new tokens are random until `prompts` replaces them."""
    spec = context.spec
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
    if settings := token_rules.left_out(network):
        context.remarks.append(f"It is decoded greedily, without the {', '.join(settings)} of its generation config.")
    positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    max_positions = positions if positions and positions > 0 else None
    token_count = _token_count(workload, context, max_positions)
    # The user's prompts have their own lengths, and any that is too long for the model is left out.
    length = spec.dims.get(axes.LENGTH, 1 if spec.data_path else main_input.shape[1]) if generator.pads_left else 1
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
