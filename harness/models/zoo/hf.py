"""Hugging Face's transformers. Code that comes with a model on the hub is never run."""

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

_TOKENS = 128
_DECODER_TOKENS = 16
_AUDIO_S = 4
_POOLING = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
_NEEDS_CONFIG = "name a folder that holds it; with that, --weights synthetic needs no download"


def _require_fit(problems: dict[str, list[str]], context: LoadContext) -> None:
    if mismatch := weights.describe_mismatch(problems):
        raise BadInput(f"the tensors in {context.spec.weights or 'its weights'} do not fit it: {mismatch}")


def _missing_weights(report: dict[str, Any], context: LoadContext) -> list[str]:
    """Those that only training may read. Any other mismatch is refused."""
    wrong = [f"{key} is {tuple(found)}, not {tuple(shape)}" for key, found, shape in sorted(report["mismatched_keys"])]
    missing, unused = (
        sorted(key for key in report[kind] if not key.endswith(weights.COUNTER))
        for kind in ("missing_keys", "unexpected_keys")
    )
    if wrong or context.checkpoint or context.spec.task == GENERATE:
        unexpected = unused if context.checkpoint else []
        _require_fit({"missing": missing, "of the wrong shape": wrong, "unexpected": unexpected}, context)
    if unused:
        context.remarks.append(f"{len(unused)} tensors of its weights are not used, such as {unused[0]}.")
    return missing


@torch.no_grad()
def _remove_unread(missing: list[str], network: Any, kwargs: dict[str, Any], context: LoadContext) -> None:
    """They are deleted if no output depends on them, so that an input which does read one raises an error."""
    state = network.state_dict()
    tensors = [state[key] for key in missing]
    floats = [tensor.fill_(torch.nan) for tensor in tensors if tensor.is_floating_point()]
    if len(floats) < len(tensors) or any(output.isnan().any() for output in trees.tensors(network(**kwargs))):
        _require_fit({"missing": missing}, context)
    for owner, _, name in (key.rpartition(".") for key in missing):
        delattr(network.get_submodule(owner), name)
    context.remarks.append(f"Its weights lack {first_few(missing)}, which it does not read.")


def _state(kind: Any, config: Any, checkpoint: Checkpoint) -> State:
    with torch.device("meta"):
        blank = kind(config)
    try:
        return weights.state_for(blank, checkpoint)
    except weights.WeightsMismatch:  # transformers renames older keys as it loads, and reports what still does not fit
        return weights.choose(checkpoint, weights.largest(checkpoint))


def _network(context: LoadContext) -> tuple[Any, list[str]]:
    """With the names of the tensors that its weights lack."""
    target, classes = context.spec.target, zoo.classes_asked(context)
    with zoo.fetching("its config.json", _NEEDS_CONFIG):
        config = transformers.AutoConfig.from_pretrained(target, trust_remote_code=False)
    if classes:
        config.num_labels = classes
    kind = next(
        (getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)), None
    )
    kind = kind or transformers.MODEL_MAPPING[type(config)]
    if not context.pretrained and not context.checkpoint:
        return kind(config).float().eval(), []
    source = {"state_dict": _state(kind, config, context.checkpoint)} if context.checkpoint else {}
    with zoo.fetching("its weights"):
        network, report = kind.from_pretrained(
            None if source else target,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused here
            output_loading_info=True,
            **source,
        )
    return network.eval(), _missing_weights(report, context)


def _processed(picture: Image.Image, processor: Any, keys: Sequence[str], **options: Any) -> list[torch.Tensor]:
    made = processor(images=picture, return_tensors="pt", **options)
    return [made[key][0] for key in keys]


def _detections(output: Any, processor: Any, size: imaging.Size, score: float) -> Any:
    return processor.post_process_object_detection(output, threshold=score, target_sizes=[size] * len(output.logits))


def evaluation(_: Workload) -> Thresholds:
    """DETR and the detectors that follow it are scored on all of their queries."""
    return {"score": 0.0}


def _with_pictures(context: LoadContext, network: Any, accepted: Sequence[str]) -> Workload:
    """The workload with its picture inputs. A processor whose size follows the picture's is held to one size."""
    with zoo.fetching("its preprocessor_config.json", _NEEDS_CONFIG):
        processor = transformers.AutoImageProcessor.from_pretrained(context.spec.target, trust_remote_code=False)
    wide, tall = (processor(images=zoo.picture(size), return_tensors="pt") for size in ((200, 300), (300, 200)))
    keys = ["pixel_values", *(key for key in wide if key != "pixel_values" and key in accepted)]
    size = tuple(wide["pixel_values"].shape[-2:])
    options: dict[str, Any] = {}
    if size != tall["pixel_values"].shape[-2:]:
        size = zoo.free_size(context, size)
        sides = {"height": size[0], "width": size[1]}
        options = {"size": sides}
        if "pixel_mask" in keys:  # its boxes are then shares of the picture, whatever the padding
            options = {"size": {"max_height": size[0], "max_width": size[1]}, "do_pad": True, "pad_size": sides}
    elif context.spec.size not in (None, size):
        raise BadInput("its processor makes pictures of {}x{} only, so --size cannot be set".format(*size))
    preprocess = partial(_processed, processor=processor, keys=keys, **options)
    kwargs = dict(zip(keys, zoo.example(preprocess, context.batch, size), strict=True))
    postprocess = None
    if type(network).__name__.endswith("ForObjectDetection"):
        score = inspect.signature(processor.post_process_object_detection).parameters["threshold"].default
        postprocess = partial(_detections, processor=processor, size=size, score=score)
    return Workload(module=network, inputs=(), kwargs=kwargs, preprocess=preprocess, postprocess=postprocess)


def _tokens(config: Any, batch: int, length: int, name: str) -> torch.Tensor:
    length = min(length, getattr(config, "max_position_embeddings", None) or length)
    return torch.from_numpy((noise_of(0, name, (batch, length)) + 1) / 2 * config.vocab_size).long()


def _optional_json(target: str, name: str) -> Any:
    """None if the model has no such file, or it cannot be had."""
    with suppress(OSError, ValueError):
        if path := transformers.utils.cached_file(target, name):
            return json.loads(Path(path).read_bytes())
    return None


def _sentence_embedding(target: str) -> dict[str, Any]:
    """The fields of a `Workload` for a model of sentence-transformers, unless it does more than pool and normalise."""
    steps = {one["type"].rpartition(".")[2]: one["path"] for one in _optional_json(target, "modules.json") or ()}
    if "Pooling" not in steps or steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        return {}
    config = _optional_json(target, f"{steps['Pooling']}/config.json") or {}
    modes = [name for name, on in config.items() if name.startswith("pooling_mode_") and on]
    pooling = config.get("pooling_mode") or _POOLING.get(modes[0] if len(modes) == 1 else "")
    return (
        {"task": "embedding", "pooling": pooling, "normalize": "Normalize" in steps}
        if pooling in _POOLING.values()
        else {}
    )


def _tokenizer(context: LoadContext) -> Any:
    """None if the model comes without one. Without its files, transformers makes one that knows no word."""
    with suppress(OSError, ValueError, ImportError, TypeError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(context.spec.target, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None
    return None


def _use(context: LoadContext) -> str:
    return "" if context.spec.task == GENERATE else ", in one forward pass"


def _with_tokens(context: LoadContext, workload: Workload, config: Any, accepted: Sequence[str]) -> Workload:
    length = context.spec.dims.get(axes.LENGTH, _TOKENS)
    ids = _tokens(config, context.batch, length, "input_ids")
    if ids.shape[1] < context.spec.dims.get(axes.LENGTH, 0):
        raise BadInput(f"it takes at most {ids.shape[1]:,} tokens, so --dim length cannot be {length:,}")
    tokens = {"input_ids": ids}
    if "attention_mask" in accepted:
        tokens["attention_mask"] = torch.ones_like(ids)
    if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 0) > 1:
        tokens["token_type_ids"] = torch.zeros_like(ids)
    if context.data is None:
        context.remarks.append(f"Its input is {ids.shape[1]} random tokens{_use(context)}.")
    more = _sentence_embedding(context.spec.target)
    return replace(workload, kwargs={**workload.kwargs, **tokens}, tokenizer=_tokenizer(context), **more)


def _with_sound(context: LoadContext, workload: Workload, name: str, accepted: Sequence[str]) -> Workload:
    with zoo.fetching("its preprocessor_config.json", _NEEDS_CONFIG):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(context.spec.target, trust_remote_code=False)
    sound = 0.1 * noise_of(0, name, (context.batch, _AUDIO_S * extractor.sampling_rate))
    made = extractor(list(sound), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    kwargs, is_wave = {name: made[name].float()}, made[name].ndim == 2
    if is_wave and "attention_mask" in made and "attention_mask" in accepted:
        kwargs["attention_mask"] = made["attention_mask"]
    if context.data is None:
        context.remarks.append(f"Its input is {_AUDIO_S} s of noise{_use(context)}.")
    named = dict.fromkeys(kwargs, (None, axes.LENGTH)) if is_wave else {}
    return replace(workload, kwargs=kwargs, processor=extractor, axes=named)


def _class_names(network: Any) -> list[str] | None:
    if not type(network).__name__.endswith(("Classification", "Detection")) or not network.config.id2label:
        return None
    labels = network.config.id2label
    return [str(labels.get(index, index)) for index in range(max(labels) + 1)]


def load(context: LoadContext) -> Workload:
    network, missing = _network(context)
    config, main = network.config, network.main_input_name
    accepted = list(inspect.signature(network.forward).parameters)
    workload = Workload(module=network, inputs=())
    if main == "pixel_values" or ("pixel_values" in accepted and hasattr(config, "vision_config")):
        workload = _with_pictures(context, network, accepted)
    elif context.spec.size:
        raise BadInput("it takes no pictures, so --size cannot be set")
    if main == "input_ids":
        workload = _with_tokens(context, workload, config.get_text_config(), accepted)
    elif main in ("input_values", "input_features"):
        workload = _with_sound(context, workload, main, accepted)
    elif main != "pixel_values":
        raise BadInput(f"it takes {main!r}, for which no example is known; run it from a FILE.py that gives one")
    if context.spec.task == GENERATE:
        return replace(workload, tokenizer=workload.tokenizer or _tokenizer(context))
    kwargs, named = dict(workload.kwargs), dict(workload.axes or {})
    if "decoder_input_ids" in accepted:
        named["decoder_input_ids"] = (None, "decoder_length")
        kwargs["decoder_input_ids"] = _tokens(
            config.get_text_config(decoder=True), context.batch, _DECODER_TOKENS, "decoder"
        )
    if "use_cache" in accepted:
        kwargs["use_cache"] = False
    if missing:
        _remove_unread(missing, network, kwargs, context)
    return replace(workload, kwargs=kwargs, axes=named, names=_class_names(network))
