"""Read an image, and prepare it for a classifier with NumPy alone, so that a saved model need not import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Size = tuple[int, int]  # height, width
Pixels = NDArray[np.float32]  # of shape (3, height, width)


def read(path: Path | str) -> Image.Image:
    """Return the image upright and in 8-bit RGB. Transparency is dropped, as it is in training."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # `convert` would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")


def pixels(image: Image.Image) -> Pixels:
    """Return the image's values, from 0 to 255."""
    return np.asarray(image, np.float32).transpose(2, 0, 1)


def resized(image: Image.Image, size: Size) -> Pixels:
    """Return the image's values, resized bilinearly with antialiasing."""
    return pixels(image.resize(size[::-1], Image.Resampling.BILINEAR))


def normalised(values: Pixels, mean: Sequence[float], std: Sequence[float]) -> Pixels:
    """Scale the values to 0..1, and standardise each channel."""
    means, deviations = np.array([mean, std], np.float32).reshape(2, -1, 1, 1)
    return np.asarray((values / np.float32(255) - means) / deviations)


def stretched(
    image: Image.Image, size: Size, mean: Sequence[float] = (0, 0, 0), std: Sequence[float] = (1, 1, 1)
) -> Pixels:
    """Resize the image to `size` regardless of its aspect ratio, and normalise it."""
    return normalised(resized(image, size), mean, std)


def cropped(
    image: Image.Image,
    size: Size,
    zoom: float = 256 / 224,
    resample: str = "bilinear",
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
) -> Pixels:
    """Preprocess as for ImageNet: resize the image to cover `zoom` times `size`, crop the centre, and normalise."""
    scale = max(round(zoom * size[0]) / image.height, round(zoom * size[1]) / image.width)
    width, height = (int(side * scale + 1e-6) for side in image.size)
    left, top = round((width - size[1]) / 2), round((height - size[0]) / 2)
    scaled = image.resize((width, height), Image.Resampling[resample.upper()])
    return normalised(pixels(scaled.crop((left, top, left + size[1], top + size[0]))), mean, std)


def as_inputs(values: Pixels, example: Sequence[Any]) -> list[Any]:
    """Return the inputs of a call whose whole batch is this image. Any further inputs are those of `example`."""
    return [np.stack([np.asarray(values, np.float32)] * len(example[0])), *example[1:]]
