"""Read what a model's files tell sentence-transformers to do before and after its network."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from harness.core.errors import BadInput
from harness.data import texts
from harness.models.zoo.hf.hub import Repository

_KNOWN_STEPS = (["Transformer"], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
# Older releases have a key for each mode of pooling, which is "pooling_mode_" and the mode, or else one of these.
_OLDER_MODES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}
_ACTIVATIONS = {"Identity": None, "Sigmoid": "sigmoid"}


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The settings of sentence-transformers for a model. The defaults are those of a model that has none."""

    pooling: str | None = None  # set for a model that gives an embedding
    normalize: bool = False
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""
    named_prompts: Mapping[str, str] = field(default_factory=dict)
    is_cross_encoder: bool = False
    activation: str | None = None  # what a cross-encoder applies to its logits


def _unsupported(what: str) -> BadInput:
    return BadInput(
        f"it is a model of sentence-transformers with {what}, which is not supported, so its answers would differ; "
        "return a module that does all of its steps from a FILE.py"
    )


def _pooling(settings: Mapping[str, Any], has_prompts: bool) -> str:
    keys = [key.removeprefix("pooling_mode_") for key in settings if key.startswith("pooling_mode_") and settings[key]]
    named = settings.get("pooling_mode") or [_OLDER_MODES.get(key, key) for key in keys] or "mean"
    mode = named if isinstance(named, str) else " and ".join(named)
    if mode not in texts.POOLINGS:
        raise _unsupported(f"the pooling {mode}")
    if has_prompts and not settings.get("include_prompt", True):
        raise _unsupported("a pooling that leaves out its prompt")
    return mode


def _cross_encoder_activation(settings: Mapping[str, Any], config: Any) -> str | None:
    """Return the path of the class that a cross-encoder names as its activation. Three releases chose three places."""
    in_config = getattr(config, "sentence_transformers", {}).get("activation_fn")
    return settings.get("activation_fn") or in_config or getattr(config, "sbert_ce_default_activation_function", None)


def read(repository: Repository, config: Any) -> Steps:
    """Return the model's steps, or raise `BadInput` if one of them cannot be done here."""
    modules = repository.json("modules.json")
    names = [module["type"].rpartition(".")[2] for module in modules]
    if names and names not in _KNOWN_STEPS:
        raise _unsupported(f"the steps {', '.join(names)}")
    settings = repository.json("config_sentence_transformers.json") if modules else {}
    of_network = repository.json("sentence_bert_config.json") if modules else {}
    if settings.get("truncate_dim"):
        raise _unsupported("a truncate_dim")
    prompts = {name: prompt or "" for name, prompt in (settings.get("prompts") or {}).items()}
    has_prompts = any(prompts.values())
    activation = (_cross_encoder_activation(settings, config) or "").rpartition(".")[2]
    if activation and activation not in _ACTIVATIONS:
        raise _unsupported(f"the activation {activation}")
    pools = "Pooling" in names
    return Steps(
        pooling=_pooling(repository.json(f"{modules[1]['path']}/config.json"), has_prompts) if pools else None,
        normalize="Normalize" in names,
        max_tokens=of_network.get("max_seq_length"),
        lower_case=bool(of_network.get("do_lower_case")),
        prompt=prompts.get(settings.get("default_prompt_name") or "", ""),
        named_prompts=prompts if has_prompts else {},
        is_cross_encoder=bool(activation),
        activation=_ACTIVATIONS.get(activation),
    )
