"""List the images in a folder, and check that each can be read, before anything is built."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

from harness.core.errors import BadInput, one_line
from harness.data import limits

MOST_PIXELS = 170_000_000  # more than a medium-format camera produces, and less than Pillow's own limit
_FORMATS = ("JPEG", "PNG", "WEBP")
_ROTATED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


@dataclass(frozen=True)
class ImageFolder:
    """The content of a folder of images. Paths are relative to `folder`."""

    folder: Path
    sizes: dict[str, tuple[int, int]]  # each image's upright width and height, by its path
    other_files: list[str]  # the files that are not images


def files_in(folder: Path) -> Iterator[Path]:
    """Yield the files in and below the folder in a fixed order.

    Hidden folders are skipped. Symbolic links are followed, unless they lead to a folder that was already visited.
    """
    seen = set()
    count = 0

    def refuse(error: OSError) -> None:
        raise BadInput(f"cannot read the files in {error.filename}: {error.strerror}")

    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(root))
        visible = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in visible if os.path.realpath(Path(root, name)) not in seen]
        limits.require_few_examples(count := count + len(names), folder)
        yield from (Path(root, name) for name in sorted(names))


def _upright_size(path: Path) -> tuple[int, int] | None:
    """Return the image's width and height after its EXIF rotation, or None if the file is not an image.

    The image is decoded in full, so that a damaged file raises `BadInput` here and not in the middle of a run.
    """
    too_large = BadInput(f"{path} has over {MOST_PIXELS // 10**6} megapixels, which is the limit; shrink or remove it")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            width, height = image.size
            if width * height > MOST_PIXELS:
                raise too_large
            image.draft(None, (1, 1))  # A JPEG is then decoded at a small scale, which still reads the whole file.
            image.load()
            return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _ROTATED else (width, height)
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError:
        raise too_large from None
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"cannot read the image {path}: {one_line(error)}; replace or remove it") from error


def read(folder: Path) -> ImageFolder:
    sizes = {
        path.relative_to(folder).as_posix(): _upright_size(path) if path.is_file() else None
        for path in list(files_in(folder))  # The files are counted before any is decoded.
    }
    images = {name: size for name, size in sizes.items() if size}
    if not images:
        raise BadInput(f"{folder} holds no JPEG, PNG or WebP image")
    return ImageFolder(folder, images, [name for name in sizes if name not in images])
