"""Load a detectron2 model from its config. The whole model is benchmarked, including its Python post-processing."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2 import model_zoo
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import MetadataCatalog
from detectron2.layers import get_norm
from detectron2.modeling import build_model
from detectron2.utils.file_io import PathManager

from harness.core import private_api
from harness.core.errors import BadInput
from harness.core.tensors import detections
from harness.core.tensors.thresholds import Thresholds
from harness.core.workload import Workload
from harness.data import checkpoints, imaging, weights
from harness.data.checkpoints import Checkpoint
from harness.models import zoo
from harness.models.load_context import LoadContext

_THRESHOLD_ATTRIBUTES = {
    "score": ("test_score_thresh",),
    "iou": ("test_nms_thresh",),
    "max_boxes": ("test_topk_per_image", "max_detections_per_image"),
}
_FIELDS = {"pred_boxes": "boxes", "pred_classes": "labels"}


class Detectron2(torch.nn.Module):
    """Wraps a model to take a batch of images, and to return a dict of tensors for each image, not `Instances`."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: torch.Tensor) -> list[dict[str, Any]]:
        outputs = []
        for result in self.network([{"image": image} for image in batch]):
            instances = result.get("instances", result.get("proposals"))
            fields = {} if instances is None else instances.get_fields()
            tensors = {_FIELDS.get(name, name): getattr(value, "tensor", value) for name, value in fields.items()}
            outputs.append(tensors | ({"sem_seg": result["sem_seg"]} if "sem_seg" in result else {}))
        return outputs


def _config_file(context: LoadContext) -> str:
    if context.spec.file:
        return context.spec.file
    folder = Path(model_zoo.__file__).with_name("configs")
    config_names = [
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.suffix in (".yaml", ".py")
    ]
    if context.spec.target not in config_names:
        raise zoo.unknown("detectron2", context.spec.target, config_names)
    return str(folder / context.spec.target)


def _from_yaml(file: str, classes: int | None) -> tuple[Any, dict[str, Any], str]:
    """Build a network from a YAML config.

    Return the network, the options with which `imaging.padded` prepares its images, and the name of its data set.
    """
    config = get_cfg()
    config.merge_from_file(file)
    config.MODEL.DEVICE = "cpu"
    if classes:
        config.MODEL.ROI_HEADS.NUM_CLASSES = config.MODEL.RETINANET.NUM_CLASSES = classes
    input_config = config.INPUT
    image_options = {
        "short": input_config.MIN_SIZE_TEST,
        "long": input_config.MAX_SIZE_TEST,
        "bgr": input_config.FORMAT == "BGR",
    }
    return build_model(config), image_options, next(iter(config.DATASETS.TRAIN), "")


def _from_python(file: str, classes: int | None) -> tuple[Any, dict[str, Any], str]:
    """Build a network from a Python `LazyConfig` file, and return the same three values as `_from_yaml`."""
    config = LazyConfig.load(file)
    if classes:
        (config.model.roi_heads if "roi_heads" in config.model else config.model).num_classes = classes
    test = config.dataloader.test
    resize = test.mapper.augmentations[0]
    image_options = {
        "short": resize.short_edge_length,
        "long": resize.max_size,
        "bgr": test.mapper.image_format == "BGR",
    }
    return instantiate(config.model), image_options, str(test.dataset.names)


def _checkpoint(context: LoadContext) -> Checkpoint | None:
    """Return the checkpoint of `--weights`, or else download the published weights. Synthetic weights give None."""
    if not context.pretrained:
        return context.checkpoint
    try:
        url = model_zoo.get_checkpoint_url(context.spec.target)
    except RuntimeError as error:
        raise BadInput("detectron2 publishes no weights for it; give --weights FILE, or --weights synthetic") from error
    with zoo.fetching("its pretrained weights"):
        return checkpoints.read(PathManager.get_local_path(url))


def _load_weights(network: Any, checkpoint: Checkpoint) -> None:
    """Load the checkpoint, ignoring the buffers that older releases saved and newer releases derive from the config."""
    derived = dict(network.named_buffers()).keys() - network.state_dict().keys()
    weights.load(network, checkpoint, ignore=lambda key, _: key in derived)


def evaluation(workload: Workload) -> Thresholds | None:
    """Return no changes, since a config holds the thresholds at which its model is evaluated.

    Return None if the score threshold is above detectron2's default, since the mAP is then not comparable with papers.
    """
    for part in workload.module.modules():
        if getattr(part, "test_score_thresh", 0) > (0.2 if type(part).__name__ == "FCOS" else 0.05):
            return None
    return {}


def _norm(norm: Any, channels: int) -> Any:
    """Make a normalisation layer as `get_norm` does, but with 32 channels when it is asked for 1.

    detectron2 0.6 learns a layer's type by making a layer of 1 channel, which recent torch refuses for a group norm.
    """
    return get_norm(norm, 32 if channels == 1 else channels)


@private_api.replaced("detectron2.modeling.meta_arch.retinanet:get_norm", _norm)
def load(context: LoadContext) -> Workload:
    PathManager.set_logging(False)  # This turns off iopath's telemetry.
    file = _config_file(context)
    classes = zoo.classes_asked(context)
    make = partial(_from_python if file.endswith(".py") else _from_yaml, file)
    checkpoint = _checkpoint(context)
    if checkpoint:
        classes = weights.classes_in(checkpoint, lambda count: make(count)[0], classes)
    network, image_options, dataset = make(classes)
    if checkpoint:
        _load_weights(network, checkpoint)
    for option, attributes in _THRESHOLD_ATTRIBUTES.items():
        for part, name in ((part, name) for part in network.modules() for name in attributes if hasattr(part, name)):
            setattr(part, name, context.take(option).get(option, getattr(part, name)))
    size = zoo.free_size(context, (image_options["short"], image_options["short"] * 3 // 2))
    preprocess = partial(imaging.padded, size=size, fill=network.pixel_mean.flatten().tolist(), **image_options)
    dataset_names = MetadataCatalog.get(dataset).get("thing_classes") if dataset else None
    is_detector = any(hasattr(part, "test_score_thresh") for part in network.modules())
    return Workload(
        module=Detectron2(network).eval(),
        inputs=zoo.example(preprocess, context.batch, size),
        preprocess=preprocess,
        postprocess=detections.as_found if is_detector else None,
        names=weights.names_for(classes, dataset_names) if classes else dataset_names,
    )
