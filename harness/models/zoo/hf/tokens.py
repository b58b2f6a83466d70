"""Give a model of text its example, and a tokeniser that cuts and pads as the model's own library does."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tokenizers
import torch
import transformers

from harness.core.errors import BadInput
from harness.core.model_spec import ANSWERING
from harness.core.workload import Workload
from harness.data import spans
from harness.data.synthetic import noise_of
from harness.models import axes
from harness.models.load_context import LoadContext
from harness.models.zoo.hf.hub import Repository
from harness.models.zoo.hf.sentence_transformers import Steps

_TOKENS = 128  # the default length of the example input


def _at_most(length: int, *limits: int | None) -> int:
    """Return the length within these limits. A model without a limit has None for it, or -1 as XLNet has."""
    return min([length, *(limit for limit in limits if limit and limit > 0)])


def random_tokens(config: Any, batch: int, length: int, name: str) -> torch.Tensor:
    """Return a batch of random token ids that `name` seeds. The length is capped at the most that the model takes."""
    length = _at_most(length, getattr(config, "max_position_embeddings", None))
    return torch.from_numpy((noise_of(0, name, (batch, length)) + 1) / 2 * config.vocab_size).long()


def tokenizer_of(repository: Repository) -> Any:
    """Return the model's tokeniser, or None if it has none.

    When the tokeniser's files are missing, transformers makes a tokeniser with only special tokens, which gives None.
    """
    with suppress(OSError, ValueError, ImportError, TypeError):
        tokenizer = repository.load(transformers.AutoTokenizer)
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None
    return None


def _share_padding_token(tokenizer: Any, config: Any) -> None:
    """Give a tokeniser that has none a padding token, and tell the model if it does not know that token.

    A decoder classifies a text by the last token that is not padding, so that token must not end every text.
    """
    known = getattr(config, "pad_token_id", None)
    if tokenizer.pad_token is None:
        endings = tokenizer("")["input_ids"][-1:]
        spare = [
            token for token in (tokenizer.eos_token_id, *tokenizer.all_special_ids) if token not in [None, *endings]
        ]
        is_known = known is not None and 0 <= known < len(tokenizer)
        tokenizer.pad_token_id = known if is_known else next(iter(spare), tokenizer.eos_token_id)
    if known is None:
        config.pad_token_id = tokenizer.pad_token_id


def _set_up(tokenizer: Any, config: Any, steps: Steps, task: object) -> None:
    _share_padding_token(tokenizer, config)
    tokenizer.model_max_length = _at_most(
        steps.max_tokens or tokenizer.model_max_length,
        getattr(config, "max_position_embeddings", None),
        spans.WINDOW_TOKENS if task == ANSWERING else None,
    )
    if steps.lower_case:
        backend = tokenizer.backend_tokenizer
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *own])


def with_tokens(
    repository: Repository, context: LoadContext, workload: Workload, steps: Steps, accepted: Sequence[str]
) -> Workload:
    """Return the workload with random tokens added to its inputs, and with the model's tokeniser."""
    network: Any = workload.module
    config = network.config.get_text_config()
    usual_length = _TOKENS
    if (tokenizer := tokenizer_of(repository)) is not None:
        _set_up(tokenizer, config, steps, workload.task)
        usual_length = min(usual_length, tokenizer.model_max_length)
    length = context.spec.dims.get(axes.LENGTH, usual_length)
    ids = random_tokens(config, context.batch, length, "input_ids")
    if ids.shape[1] < context.spec.dims.get(axes.LENGTH, 0):
        raise BadInput(f"it takes at most {ids.shape[1]:,} tokens, so --dim length cannot be {length:,}")
    tokens = {"input_ids": ids}
    if "attention_mask" in accepted:
        tokens["attention_mask"] = torch.ones_like(ids)
    gives_types = "token_type_ids" in getattr(tokenizer, "model_input_names", ())
    if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 2 if gives_types else 0) > 1:
        tokens["token_type_ids"] = torch.zeros_like(ids)
    return replace(
        workload,
        kwargs={**workload.kwargs, **tokens},
        tokenizer=tokenizer,
        prompt=steps.prompt,
        named_prompts=steps.named_prompts,
    )
