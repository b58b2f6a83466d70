"""Make a model's network, and load its weights."""

from typing import Any

import torch
import transformers

from harness.core.errors import BadInput, first_few
from harness.core.tensors import trees
from harness.data import weights
from harness.data.checkpoints import Checkpoint, State
from harness.models import half_weights, zoo
from harness.models.load_context import LoadContext
from harness.models.zoo.hf.hub import Repository


def require_fit(problems: dict[str, list[str]], context: LoadContext) -> None:
    """Raise `BadInput` if any tensor has a problem. `problems` has the names of the tensors, by their problem."""
    if mismatch := weights.describe_mismatch(problems):
        raise BadInput(f"the tensors in {context.spec.weights or 'its weights'} do not fit it: {mismatch}")


def _missing_weights(report: dict[str, Any], context: LoadContext) -> list[str]:
    """Check transformers' loading report, and return the names of the tensors that the weights lack.

    A missing tensor is tolerated here, since only training may need it, and `remove_unread` checks that later. It is
    refused at once with `--weights FILE`. A tensor of the wrong shape is always refused.
    """
    wrong_shapes = [
        f"{key} is {tuple(stored)}, not {tuple(shape)}" for key, stored, shape in sorted(report["mismatched_keys"])
    ]
    missing, unused = (
        sorted(key for key in report[category] if not key.endswith(weights.COUNTER))
        for category in ("missing_keys", "unexpected_keys")
    )
    if wrong_shapes or context.checkpoint:
        unexpected = unused if context.checkpoint else []
        require_fit({"missing": missing, "of the wrong shape": wrong_shapes, "unexpected": unexpected}, context)
    if unused:
        context.remarks.append(f"{len(unused)} tensors of its weights are not used, such as {unused[0]}.")
    return missing


@torch.no_grad()
def remove_unread(missing: list[str], network: Any, kwargs: dict[str, Any], context: LoadContext) -> None:
    """Delete the `missing` tensors from the network, or refuse the weights if an output depends on any of them.

    The tensors are filled with NaN to see whether they reach an output. Deleting them afterwards means that another
    input which does need them raises an error, rather than giving a wrong result.
    """
    state = network.state_dict()
    tensors = [state[key] for key in missing]
    floats = [tensor.fill_(torch.nan) for tensor in tensors if tensor.is_floating_point()]
    if len(floats) < len(tensors) or any(output.isnan().any() for output in trees.tensors(network(**kwargs))):
        require_fit({"missing": missing}, context)
    for owner, _, name in (key.rpartition(".") for key in missing):
        delattr(network.get_submodule(owner), name)
    context.remarks.append(f"Its weights lack {first_few(missing)}, which it does not read.")


def _state_dict(model_class: Any, config: Any, checkpoint: Checkpoint) -> State:
    """Return the state dict in the checkpoint that fits the model, or the largest state dict if none fits."""
    with torch.device("meta"):
        blank = model_class(config)
    try:
        return weights.state_for(blank, checkpoint)
    except weights.WeightsMismatch:
        # transformers renames older keys as it loads them, and reports the keys that still do not fit.
        return weights.choose(checkpoint, weights.largest(checkpoint))


def _class_of(config: Any, without_head: bool) -> Any:
    """Return the class that the config names, or the class without a head if that is wanted or none is named."""
    if without_head and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.MODEL_FOR_TEXT_ENCODING_MAPPING[type(config)]  # T5 embeds with its encoder alone.
    if without_head or not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    if known := [name for name in config.architectures if hasattr(transformers, name)]:
        return getattr(transformers, known[0])
    raise BadInput(
        f"transformers {transformers.__version__} has no class {config.architectures[0]}, and a model's own code is "
        "never run; upgrade transformers, or load the model yourself in a FILE.py"
    )


def load(repository: Repository, config: Any, context: LoadContext, without_head: bool) -> tuple[Any, list[str]]:
    """Return the network in fp32, and the names of the tensors that its weights lack."""
    model_class = _class_of(config, without_head)
    # A missing or mismatched tensor then appears in the report, from which `_missing_weights` refuses it.
    options = {"config": config, "ignore_mismatched_sizes": True, "output_loading_info": True}
    if context.pretrained:
        network, report = repository.load_weights(model_class, dtype="auto", **options)
        context.saved_as = half_weights.saved_as(network, network.dtype)
    elif context.checkpoint:
        state = _state_dict(model_class, config, context.checkpoint)
        with zoo.fetching("its weights"):
            network, report = model_class.from_pretrained(None, state_dict=state, dtype=torch.float32, **options)
    else:
        network, report = model_class(config), None
    # transformers reads this file only along with the model's own weights.
    if not context.pretrained and network.can_generate() and (generation := repository.json("generation_config.json")):
        network.generation_config = transformers.GenerationConfig.from_dict(generation)
    missing = _missing_weights(report, context) if report else []
    if without_head and any(key.startswith("pooler.") for key in missing):  # A model with a head may lack this layer.
        network.pooler = None
        missing = [key for key in missing if not key.startswith("pooler.")]
    return network.float().eval(), missing
