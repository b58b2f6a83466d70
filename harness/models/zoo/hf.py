"""Load a model with Hugging Face's transformers. Code that comes with a model on the hub is never run."""

import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from harness.core.errors import BadInput, first_few
from harness.core.model_spec import GENERATE
from harness.core.tensors import trees
from harness.core.tensors.thresholds import Thresholds
from harness.core.workload import Workload
from harness.data import imaging, weights
from harness.data.checkpoints import Checkpoint, State
from harness.data.synthetic import noise_of
from harness.models import axes, zoo
from harness.models.load_context import LoadContext

_TOKENS = 128  # the default length of the example input
_DECODER_TOKENS = 16  # the length of the example input of an encoder-decoder model's decoder
_AUDIO_S = 4  # the length of the example sound, in seconds
_POOLING = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_NEEDS_CONFIG = "name a local folder that holds that file, and add --weights synthetic to avoid any download"


def _require_fit(problems: dict[str, list[str]], context: LoadContext) -> None:
    if mismatch := weights.describe_mismatch(problems):
        raise BadInput(f"the tensors in {context.spec.weights or 'its weights'} do not fit it: {mismatch}")


def _missing_weights(report: dict[str, Any], context: LoadContext) -> list[str]:
    """Check transformers' loading report, and return the names of the tensors that the weights lack.

    A missing tensor is tolerated here, since only training may need it, and `_remove_unread` checks that later. It is
    refused at once with `--weights FILE` or for generation. A tensor of the wrong shape is always refused.
    """
    wrong_shapes = [
        f"{key} is {tuple(stored)}, not {tuple(shape)}" for key, stored, shape in sorted(report["mismatched_keys"])
    ]
    missing, unused = (
        sorted(key for key in report[category] if not key.endswith(weights.COUNTER))
        for category in ("missing_keys", "unexpected_keys")
    )
    if wrong_shapes or context.checkpoint or context.spec.task == GENERATE:
        unexpected = unused if context.checkpoint else []
        _require_fit({"missing": missing, "of the wrong shape": wrong_shapes, "unexpected": unexpected}, context)
    if unused:
        context.remarks.append(f"{len(unused)} tensors of its weights are not used, such as {unused[0]}.")
    return missing


@torch.no_grad()
def _remove_unread(missing: list[str], network: Any, kwargs: dict[str, Any], context: LoadContext) -> None:
    """Delete the `missing` tensors from the network, or refuse the weights if an output depends on any of them.

    The tensors are filled with NaN to see whether they reach an output. Deleting them afterwards means that another
    input which does need them raises an error, rather than giving a wrong result.
    """
    state = network.state_dict()
    tensors = [state[key] for key in missing]
    floats = [tensor.fill_(torch.nan) for tensor in tensors if tensor.is_floating_point()]
    if len(floats) < len(tensors) or any(output.isnan().any() for output in trees.tensors(network(**kwargs))):
        _require_fit({"missing": missing}, context)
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


def _network(context: LoadContext) -> tuple[Any, list[str]]:
    """Return the network, and the names of the tensors that its weights lack."""
    target = context.spec.target
    classes = zoo.classes_asked(context)
    with zoo.fetching("its config.json", _NEEDS_CONFIG):
        config = transformers.AutoConfig.from_pretrained(target, trust_remote_code=False)
    if classes:
        config.num_labels = classes
    model_class = next(
        (getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)), None
    )
    model_class = model_class or transformers.MODEL_MAPPING[type(config)]
    if not context.pretrained and not context.checkpoint:
        return model_class(config).float().eval(), []
    source = {"state_dict": _state_dict(model_class, config, context.checkpoint)} if context.checkpoint else {}
    with zoo.fetching("its weights"):
        network, report = model_class.from_pretrained(
            None if source else target,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # Mismatches then appear in the report, and `_missing_weights` refuses them.
            output_loading_info=True,
            **source,
        )
    return network.eval(), _missing_weights(report, context)


def _processed(image: Image.Image, processor: Any, keys: Sequence[str], **options: Any) -> list[torch.Tensor]:
    produced = processor(images=image, return_tensors="pt", **options)
    return [produced[key][0] for key in keys]


def _detections(output: Any, processor: Any, size: imaging.Size, score: float) -> Any:
    return processor.post_process_object_detection(output, threshold=score, target_sizes=[size] * len(output.logits))


def evaluation(_: Workload) -> Thresholds:
    """Return a score threshold of 0, since papers score DETR and its successors on all of their queries."""
    return {"score": 0.0}


def _with_images(context: LoadContext, network: Any, accepted: Sequence[str]) -> Workload:
    """Return a workload with the network's image inputs. `accepted` names the parameters of the network's `forward`.

    If the processor's output size depends on the image, the processor is given options that fix the size.
    """
    with zoo.fetching("its preprocessor_config.json", _NEEDS_CONFIG):
        processor = transformers.AutoImageProcessor.from_pretrained(context.spec.target, trust_remote_code=False)
    wide, tall = (processor(images=zoo.synthetic_image(size), return_tensors="pt") for size in ((200, 300), (300, 200)))
    keys = ["pixel_values", *(key for key in wide if key != "pixel_values" and key in accepted)]
    size = tuple(wide["pixel_values"].shape[-2:])
    options: dict[str, Any] = {}
    if size != tall["pixel_values"].shape[-2:]:
        size = zoo.free_size(context, size)
        sides = {"height": size[0], "width": size[1]}
        options = {"size": sides}
        if "pixel_mask" in keys:  # With a mask, boxes are relative to the unpadded image, so padding is safe.
            options = {"size": {"max_height": size[0], "max_width": size[1]}, "do_pad": True, "pad_size": sides}
    elif context.spec.size not in (None, size):
        raise BadInput("its processor makes only images of {}x{}, so --size cannot be set".format(*size))
    preprocess = partial(_processed, processor=processor, keys=keys, **options)
    kwargs = dict(zip(keys, zoo.example(preprocess, context.batch, size), strict=True))
    postprocess = None
    if type(network).__name__.endswith("ForObjectDetection"):
        score = inspect.signature(processor.post_process_object_detection).parameters["threshold"].default
        postprocess = partial(_detections, processor=processor, size=size, score=score)
    return Workload(module=network, inputs=(), kwargs=kwargs, preprocess=preprocess, postprocess=postprocess)


def _random_tokens(config: Any, batch: int, length: int, name: str) -> torch.Tensor:
    """Return a batch of random token ids that `name` seeds. The length is capped at the most that the model takes."""
    length = min(length, getattr(config, "max_position_embeddings", None) or length)
    return torch.from_numpy((noise_of(0, name, (batch, length)) + 1) / 2 * config.vocab_size).long()


def _optional_json(target: str, name: str) -> Any:
    """Return the content of the model's JSON file, or None if the file is missing or cannot be downloaded or read."""
    with suppress(OSError, ValueError):
        if path := transformers.utils.cached_file(target, name):
            return json.loads(Path(path).read_bytes())
    return None


def _sentence_embedding(target: str) -> dict[str, Any]:
    """Return the `Workload` fields that describe the embedding of a sentence-transformers model.

    The result is empty for any other model, and for a model that does more than mean or CLS pooling and normalising.
    """
    steps = {step["type"].rpartition(".")[2]: step["path"] for step in _optional_json(target, "modules.json") or ()}
    if "Pooling" not in steps or steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        return {}
    config = _optional_json(target, f"{steps['Pooling']}/config.json") or {}
    modes = [name for name, is_enabled in config.items() if name.startswith("pooling_mode_") and is_enabled]
    pooling = config.get("pooling_mode") or _POOLING.get(modes[0] if len(modes) == 1 else "")
    return (
        {"task": "embedding", "pooling": pooling, "normalize": "Normalize" in steps}
        if pooling in _POOLING.values()
        else {}
    )


def _tokenizer(context: LoadContext) -> Any:
    """Return the model's tokeniser, or None if it has none.

    When the tokeniser's files are missing, transformers makes a tokeniser with only special tokens, which gives None.
    """
    with suppress(OSError, ValueError, ImportError, TypeError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(context.spec.target, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None
    return None


def _remark_ending(context: LoadContext) -> str:
    """Return the words that end a remark on the example input, which say that the model does not generate."""
    return "" if context.spec.task == GENERATE else ", in one forward pass"


def _set_own_maximum(tokenizer: Any, config: Any, target: str) -> None:
    """Lower the tokeniser's `model_max_length` to the length at which the model's own pipeline cuts a text."""
    positions = getattr(config, "max_position_embeddings", None)
    sentence_config = _optional_json(target, "sentence_bert_config.json") or {}
    limits = (tokenizer.model_max_length, positions, sentence_config.get("max_seq_length"))
    tokenizer.model_max_length = min(limit for limit in limits if limit and limit > 0)


def _with_tokens(context: LoadContext, workload: Workload, config: Any, accepted: Sequence[str]) -> Workload:
    """Return the workload with random tokens added to its inputs, and with the model's tokeniser."""
    usual_length = _TOKENS
    if (tokenizer := _tokenizer(context)) is not None:
        _set_own_maximum(tokenizer, config, context.spec.target)
        usual_length = min(usual_length, tokenizer.model_max_length)
    length = context.spec.dims.get(axes.LENGTH, usual_length)
    ids = _random_tokens(config, context.batch, length, "input_ids")
    if ids.shape[1] < context.spec.dims.get(axes.LENGTH, 0):
        raise BadInput(f"it takes at most {ids.shape[1]:,} tokens, so --dim length cannot be {length:,}")
    tokens = {"input_ids": ids}
    if "attention_mask" in accepted:
        tokens["attention_mask"] = torch.ones_like(ids)
    if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 0) > 1:
        tokens["token_type_ids"] = torch.zeros_like(ids)
    if context.data is None:
        context.remarks.append(f"Its input is {ids.shape[1]} random tokens{_remark_ending(context)}.")
    embedding_fields = _sentence_embedding(context.spec.target)
    return replace(workload, kwargs={**workload.kwargs, **tokens}, tokenizer=tokenizer, **embedding_fields)


def _with_sound(context: LoadContext, workload: Workload, name: str, accepted: Sequence[str]) -> Workload:
    """Return the workload with processed noise as the input called `name`, and with the model's feature extractor."""
    with zoo.fetching("its preprocessor_config.json", _NEEDS_CONFIG):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(context.spec.target, trust_remote_code=False)
    sound = 0.1 * noise_of(0, name, (context.batch, _AUDIO_S * extractor.sampling_rate))
    features = extractor(list(sound), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    kwargs = {name: features[name].float()}
    # Unless the extractor pads every sound to one length, as Whisper's does, a shorter sound gives a shorter input.
    shorter = extractor(
        list(sound[:, : sound.shape[1] // 2]), sampling_rate=extractor.sampling_rate, return_tensors="pt"
    )
    has_length = shorter[name].shape[1] != features[name].shape[1]
    if has_length and "attention_mask" in features and "attention_mask" in accepted:
        kwargs["attention_mask"] = features["attention_mask"]
    if context.data is None:
        context.remarks.append(f"Its input is {_AUDIO_S} s of noise{_remark_ending(context)}.")
    named_axes = dict.fromkeys(kwargs, (None, axes.LENGTH)) if has_length else {}
    tokenizer = _tokenizer(context) if type(workload.module).__name__.endswith("ForCTC") else None
    transcribe = None if tokenizer is None else tokenizer.decode
    return replace(workload, kwargs=kwargs, processor=extractor, transcribe=transcribe, axes=named_axes)


def _class_names(network: Any) -> list[str] | None:
    if not type(network).__name__.endswith(("Classification", "Detection")) or not network.config.id2label:
        return None
    labels = network.config.id2label
    return [str(labels.get(index, index)) for index in range(max(labels) + 1)]


def load(context: LoadContext) -> Workload:
    network, missing = _network(context)
    config = network.config
    main_input = network.main_input_name
    accepted = list(inspect.signature(network.forward).parameters)
    workload = Workload(module=network, inputs=())
    if main_input == "pixel_values" or ("pixel_values" in accepted and hasattr(config, "vision_config")):
        workload = _with_images(context, network, accepted)
    elif context.spec.size:
        raise BadInput("it does not take images, so --size cannot be set")
    if main_input == "input_ids":
        workload = _with_tokens(context, workload, config.get_text_config(), accepted)
    elif main_input in ("input_values", "input_features"):
        workload = _with_sound(context, workload, main_input, accepted)
    elif main_input != "pixel_values":
        raise BadInput(
            f"it takes {main_input!r}, for which no example is known; run it from a FILE.py that gives an example"
        )
    if context.spec.task == GENERATE:
        return replace(workload, tokenizer=workload.tokenizer or _tokenizer(context))
    kwargs = dict(workload.kwargs)
    named_axes = dict(workload.axes or {})
    if "decoder_input_ids" in accepted:
        named_axes["decoder_input_ids"] = (None, "decoder_length")
        kwargs["decoder_input_ids"] = _random_tokens(
            config.get_text_config(decoder=True), context.batch, _DECODER_TOKENS, "decoder"
        )
    if "use_cache" in accepted:
        kwargs["use_cache"] = False
    if workload.task == "embedding" and type(network).__name__.endswith("Model"):
        workload = replace(workload, outputs=["last_hidden_state"])  # sentence-transformers reads nothing else.
    if missing:
        _remove_unread(missing, network, kwargs, context)
    return replace(workload, kwargs=kwargs, axes=named_axes, names=_class_names(network))
