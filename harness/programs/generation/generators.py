"""A model of transformers as three functions: a pass without a cache, a prefill, and a step with the cache."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


def _cache(tensors: Tensors = ()) -> Any:
    """One that holds these keys and values, layer by layer. Its constructor would copy them."""
    from transformers import cache_utils

    cache = cache_utils.DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        if keys.shape[2] != values.shape[2]:  # which also tells an exporter that they are one length
            raise ValueError("the cache has more keys than values, or fewer")
        layer = cache_utils.DynamicLayer()
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        cache.layers.append(layer)
    return cache


def _content(cache: Any) -> list[Tensor]:
    if not cache.layers:
        raise ValueError("the model leaves the cache empty")
    return [tensor.contiguous() for layer in cache.layers for tensor in (layer.keys, layer.values)]


class Generator(torch.nn.Module, ABC):
    """Its `forward` uses no cache, and so is the reference for its `prefill` and `step`.

    Those two give the next token's logits, and then the state. A step gives only the first tensors of the state, which
    grow by one token. `names` are those of the prompt's tensors.
    """

    pads_left: bool

    def __init__(self, network: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.network, self.names = network, list(names)
        self._accepted = set(inspect.signature(network.forward).parameters)
        self._cache_name = "cache" if "cache" in self._accepted else "past_key_values"

    def forward(self, *, new_tokens: Tensor, **prompt: Tensor) -> dict[str, Tensor]:
        """The logits from which each of `new_tokens` was to be chosen, as (batch, new tokens, vocabulary)."""
        return {"logits": self._without_cache(prompt, new_tokens[:, :-1])}

    @abstractmethod
    def _without_cache(self, prompt: dict[str, Tensor], earlier: Tensor) -> Tensor: ...

    @abstractmethod
    def prefill(self, prompt: dict[str, Tensor]) -> Tensors: ...

    @abstractmethod
    def step(self, token: Tensor, state: Tensors) -> Tensors: ...

    @abstractmethod
    def growing_axes(self, state: Tensors) -> list[int]:
        """For each tensor of the state that grows, the axis of its tokens."""

    def forced(self, count: int) -> list[int | None]:
        """The tokens that the model's generation config puts first, such as a task's. The others are None."""
        config = self.network.generation_config
        tokens = [token for _, token in sorted(getattr(config, "forced_decoder_ids", None) or ())]
        if config.forced_bos_token_id is not None and not self.pads_left:
            tokens = [config.forced_bos_token_id, *tokens[1:]]
        if tokens and (no_timestamps := getattr(config, "no_timestamps_token_id", None)) not in (None, *tokens):
            tokens.append(no_timestamps)
        return [*tokens, *[None] * count][:count]

    def end_tokens(self) -> list[int]:
        ends = self.network.generation_config.eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())


class Causal(Generator):
    """The state is the attention mask, and then each layer's keys and values."""

    pads_left = True

    def _logits(self, ids: Tensor, mask: Tensor, kept: int, cache: Any) -> Tensor:
        more: dict[str, Any] = {self._cache_name: cache}
        if "position_ids" in self._accepted:
            more["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if "logits_to_keep" in self._accepted:
            more["logits_to_keep"] = kept
        output = self.network(input_ids=ids, attention_mask=mask, use_cache=cache is not None, **more)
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
    """The prefill runs the encoder too.

    The state is the keys and values of self-attention, those of cross-attention, the encoder's output, and its mask if
    it has one.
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
        encoded, own, cross = self._encoded(prompt), _cache(), _cache()
        logits = self._logits(self._started(encoded[0]), encoded, own, cross)
        return logits[:, 0], *_content(own), *_content(cross), *encoded

    def step(self, token: Tensor, state: Tensors) -> Tensors:
        count = len(self.growing_axes(state))
        own, cross = _cache(state[:count]), _cache(state[count : 2 * count])
        return self._logits(token, state[2 * count :], own, cross)[:, 0], *_content(own)

    def growing_axes(self, state: Tensors) -> list[int]:
        return [2] * ((len(state) - self._from_encoder) // 2)
