"""Wrap a model from transformers as three functions: a pass without a cache, a prefill, and a step with the cache."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.programs.generation import token_rules

Tensors = Sequence[Tensor]


def _cache(tensors: Tensors = ()) -> Any:
    """Return a `DynamicCache` that holds these tensors, which are each layer's keys and then its values.

    The layers are filled in by hand, because the cache's constructor would copy the tensors.
    """
    from transformers import cache_utils

    cache = cache_utils.DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        if keys.shape[2] != values.shape[2]:  # This check also tells an exporter that the two lengths are equal.
            raise ValueError("the cache has more keys than values, or fewer")
        layer = cache_utils.DynamicLayer()
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        cache.layers.append(layer)
    return cache


def _content(cache: Any) -> list[Tensor]:
    """Return each layer's keys and values from the cache, as a flat list."""
    if not cache.layers:
        raise ValueError("the model leaves the cache empty")
    return [tensor.contiguous() for layer in cache.layers for tensor in (layer.keys, layer.values)]


class Generator(torch.nn.Module, ABC):
    """A model that generates. Its `forward` uses no cache, and so is the reference for `prefill` and `step`.

    `prefill` and `step` return the next token's logits, followed by tensors of the state. `prefill` returns the whole
    state. `step` returns only the leading tensors, which have grown by a token. `names` holds the names of the prompt's
    tensors.
    """

    pads_left: bool  # whether padding goes before the prompt

    def __init__(self, network: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self.names = list(names)
        self._accepted = set(inspect.signature(network.forward).parameters)
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"
        self.rules = token_rules.of(network)

    def forward(self, *, new_tokens: Tensor, **prompt: Tensor) -> dict[str, Tensor]:
        """Return the logits that predict each of `new_tokens`, with the shape (batch, new tokens, vocabulary)."""
        return {"logits": self._without_cache(prompt, new_tokens[:, :-1])}

    @abstractmethod
    def _without_cache(self, prompt: dict[str, Tensor], earlier: Tensor) -> Tensor: ...

    @abstractmethod
    def prefill(self, prompt: dict[str, Tensor]) -> Tensors: ...

    @abstractmethod
    def step(self, token: Tensor, state: Tensors) -> Tensors: ...

    @abstractmethod
    def growing_axes(self, state: Tensors) -> list[int]:
        """Return the axis of tokens for each tensor of the state that grows."""

    def end_tokens(self) -> list[int]:
        ends = self.network.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())


class Causal(Generator):
    """A decoder-only model. Its state is the attention mask, followed by each layer's keys and values."""

    pads_left = True

    def _logits(self, ids: Tensor, mask: Tensor, kept: int, cache: Any) -> Tensor:
        optional_arguments: dict[str, Any] = {self._cache_name: cache}
        if "position_ids" in self._accepted:
            optional_arguments["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if "logits_to_keep" in self._accepted:
            optional_arguments["logits_to_keep"] = kept
        output = self.network(input_ids=ids, attention_mask=mask, use_cache=cache is not None, **optional_arguments)
        logits: Tensor = output.logits[:, -kept:]
        return logits

    def _without_cache(self, prompt: dict[str, Tensor], earlier: Tensor) -> Tensor:
        ids = torch.cat([prompt["input_ids"], earlier], 1)
        mask = torch.cat([prompt["attention_mask"], torch.ones_like(earlier)], 1)
        return self._logits(ids, mask, earlier.shape[1] + 1, None)

    def _with_cache(self, ids: Tensor, mask: Tensor, cache: Any) -> Tensors:
        return self._logits(ids, mask, 1, cache)[:, 0], mask, *_content(cache)

    def prefill(self, prompt: dict[str, Tensor]) -> Tensors:
        return self._with_cache(prompt["input_ids"], prompt["attention_mask"].clone(), _cache())

    def step(self, token: Tensor, state: Tensors) -> Tensors:
        return self._with_cache(token, torch.cat([state[0], torch.ones_like(token)], 1), _cache(state[1:]))

    def growing_axes(self, state: Tensors) -> list[int]:
        return [1] + [2] * (len(state) - 1)


class EncoderDecoder(Generator):
    """A model with an encoder and a decoder. The prefill runs the encoder too.

    The state holds, in order, the keys and values of self-attention, the keys and values of cross-attention, the
    encoder's output, and the encoder's mask if there is a mask.
    """

    pads_left = False

    def __init__(self, network: Any, names: Sequence[str]) -> None:
        super().__init__(network, names)
        self._start = network.generation_config.decoder_start_token_id
        if self._start is None:
            raise ValueError("its config has no decoder_start_token_id")
        self._from_encoder = 1 + ("attention_mask" in names)

    def _encoded(self, prompt: dict[str, Tensor]) -> list[Tensor]:
        hidden = self.network.get_encoder()(**prompt)[0]
        return [hidden, prompt["attention_mask"].clone()] if "attention_mask" in prompt else [hidden]

    def _started(self, hidden: Tensor) -> Tensor:
        """Return the decoder's start token for each sequence in the batch."""
        return torch.full((hidden.shape[0], 1), self._start, device=hidden.device)

    def _logits(self, ids: Tensor, encoded: Tensors, *caches: Any) -> Tensor:
        from transformers import cache_utils, modeling_outputs

        logits: Tensor = self.network(
            encoder_outputs=modeling_outputs.BaseModelOutput(last_hidden_state=encoded[0]),
            decoder_input_ids=ids,
            use_cache=bool(caches),
            **({self._cache_name: cache_utils.EncoderDecoderCache(*caches)} if caches else {}),
            **({"attention_mask": encoded[1]} if len(encoded) > 1 else {}),
        ).logits
        return logits

    def _without_cache(self, prompt: dict[str, Tensor], earlier: Tensor) -> Tensor:
        encoded = self._encoded(prompt)
        return self._logits(torch.cat([self._started(encoded[0]), earlier], 1), encoded)

    def prefill(self, prompt: dict[str, Tensor]) -> Tensors:
        encoded = self._encoded(prompt)
        self_cache, cross_cache = _cache(), _cache()
        logits = self._logits(self._started(encoded[0]), encoded, self_cache, cross_cache)
        return logits[:, 0], *_content(self_cache), *_content(cross_cache), *encoded

    def step(self, token: Tensor, state: Tensors) -> Tensors:
        count = len(self.growing_axes(state))
        self_cache, cross_cache = _cache(state[:count]), _cache(state[count : 2 * count])
        return self._logits(token, state[2 * count :], self_cache, cross_cache)[:, 0], *_content(self_cache)

    def growing_axes(self, state: Tensors) -> list[int]:
        return [2] * ((len(state) - self._from_encoder) // 2)
