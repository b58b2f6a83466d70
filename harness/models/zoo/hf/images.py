"""Give a model of images its example, with its processor's steps before and after the network."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image

from harness.core.errors import BadInput
from harness.core.workload import Workload
from harness.data import imaging
from harness.models import zoo
from harness.models.load_context import LoadContext
from harness.models.zoo.hf.hub import Repository


def _processed(image: Image.Image, processor: Any, keys: Sequence[str], **options: Any) -> list[torch.Tensor]:
    produced = processor(images=image, return_tensors="pt", **options)
    return [produced[key][0] for key in keys]


def _detections(output: Any, processor: Any, size: imaging.Size, score: float) -> Any:
    return processor.post_process_object_detection(output, threshold=score, target_sizes=[size] * len(output.logits))


def workload_of(repository: Repository, context: LoadContext, network: Any, accepted: Sequence[str]) -> Workload:
    """Return a workload with the network's image inputs. `accepted` names the parameters of the network's `forward`.

    If the processor's output size depends on the image, the processor is given options that fix the size.
    """
    processor = repository.require(transformers.AutoImageProcessor, "preprocessor_config.json")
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
