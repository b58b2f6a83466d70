"""Turn images into a model's inputs, and map its boxes back onto the images. A saved model gets a copy of this file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from harness.data import image_arrays

Size = image_arrays.Size
Frame = tuple[float, float, float, float]  # where the whole image lies, in input pixels: x1, y1, x2, y2
read = image_arrays.read


def pixels(image: Image.Image) -> Tensor:
    """Return the image as a float tensor of shape (3, height, width), with values from 0 to 255."""
    return torch.from_numpy(image_arrays.pixels(image))


def resized(image: Image.Image, size: Size, antialias: bool) -> Tensor:
    """Return the image's pixels, resized bilinearly.

    With `antialias` the result is Pillow's. Without it, the result matches OpenCV and torchvision's detectors.
    """
    if antialias:
        return torch.from_numpy(image_arrays.resized(image, size))
    return torch.nn.functional.interpolate(pixels(image)[None], size, mode="bilinear")[0]


def placed(values: Tensor, size: Size, fill: Sequence[float], top: int = 0, left: int = 0) -> Tensor:
    """Return a canvas of this size and `fill` colour, with the values pasted at (`top`, `left`)."""
    canvas = values.new_tensor(fill).view(-1, 1, 1).repeat(1, *size)
    canvas[:, top : top + values.shape[1], left : left + values.shape[2]] = values
    return canvas


def stretched(
    image: Image.Image,
    size: Size,
    mean: Sequence[float] = (0, 0, 0),
    std: Sequence[float] = (1, 1, 1),
    antialias: bool = True,
) -> Tensor:
    """Resize the image to `size` regardless of its aspect ratio, scale it to 0..1, and normalise it."""
    return torch.from_numpy(image_arrays.normalised(resized(image, size, antialias).numpy(), mean, std))


def cropped(image: Image.Image, size: Size, **options: Any) -> Tensor:
    """Preprocess as for ImageNet. `image_arrays.cropped` has the options."""
    return torch.from_numpy(image_arrays.cropped(image, size, **options))


def padded(
    image: Image.Image,
    size: Size,
    short: int,
    long: int,
    fill: Sequence[float],
    bgr: bool = False,
    unit: float = 1.0,
    antialias: bool = True,
) -> tuple[Tensor, Frame]:
    """Preprocess as for COCO: resize the image, and pad it on the right and below. Return the tensor and its frame.

    The short side becomes `short`, unless the long side would then exceed `long` or the image would not fit in `size`.
    Pixel values, from 0 to 255, are divided by `unit`.
    """
    fitting_scale = min(size[0] / image.height, size[1] / image.width)
    scale = min(short / min(image.size), long / max(image.size), fitting_scale)
    width, height = (max(1, int(side * scale + 0.5)) for side in image.size)
    values = resized(image, (height, width), antialias) / unit
    return placed(values.flip(0) if bgr else values, size, fill), (0, 0, width, height)


def capacity(example: Sequence[Tensor], listed: bool) -> int:
    """Return how many images a call takes.

    This is the batch size of the first tensor or, if the model takes a list of images (`listed`), the number of 3-D
    tensors.
    """
    return sum(tensor.ndim == 3 for tensor in example) if listed else len(example[0])


def parts(preprocess: Callable[[Image.Image], Any], image: Image.Image) -> tuple[list[Tensor], Frame]:
    """Preprocess an image. Return a tensor for each model input that the image feeds, and the image's frame."""
    result = preprocess(image)
    values, frame = result if isinstance(result, tuple) else (result, None)
    tensors = values if isinstance(values, list) else [values]
    return tensors, frame or (0, 0, tensors[0].shape[-1], tensors[0].shape[-2])


def stacked(prepared: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Stack the tensors of several images into a batch for each model input."""
    return [torch.stack(tensors) for tensors in zip(*prepared, strict=True)]


def prepare(
    images: Iterable[Image.Image], preprocess: Callable[[Image.Image], Any], example: Sequence[Tensor], listed: bool
) -> tuple[list[Tensor], list[Frame]]:
    """Return the input tensors for a call on these images, and the frame of each image.

    The last image is repeated to fill a short batch. Inputs that do not come from images are taken from `example`.
    """
    results = [parts(preprocess, image) for image in images]
    prepared = [image_tensors for image_tensors, _ in results]
    frames = [frame for _, frame in results]
    prepared += prepared[-1:] * (capacity(example, listed) - len(prepared))
    tensors = [image_tensors[0] for image_tensors in prepared] if listed else stacked(prepared)
    for tensor, expected in zip(tensors, example, strict=False):
        if tensor.shape != expected.shape:
            raise ValueError(f"preprocess makes {tuple(tensor.shape)}, and the model takes {tuple(expected.shape)}")
    converted = [tensor.to(expected.dtype) for tensor, expected in zip(tensors, example, strict=False)]
    return [*converted, *example[len(converted) :]], frames


def mapped_back(detections: Mapping[str, Any], frame: Frame, image_size: tuple[int, int]) -> dict[str, Tensor]:
    """Convert detections from input pixels to the image's own pixels, and clip them to the image.

    Boxes that are left without an area are dropped. `image_size` is the image's width and height.
    """
    boxes, scores, labels = (torch.as_tensor(detections[key]).cpu() for key in ("boxes", "scores", "labels"))
    corners = torch.tensor(frame, dtype=torch.float64)
    sides = torch.tensor(image_size * 2)
    boxes = ((boxes.reshape(-1, 4) - corners[:2].repeat(2)) / (corners[2:] - corners[:2]).repeat(2)).clamp(0, 1) * sides
    visible = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    return {"boxes": boxes[visible], "scores": scores[visible], "labels": labels[visible]}
