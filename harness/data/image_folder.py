"""List the pictures in a folder, and check that each can be read, before anything is built."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

from harness.core.errors import BadInput, one_line

MOST_PIXELS = 170_000_000  # above a medium-format camera's, and below what Pillow refuses
_FORMATS = ("JPEG", "PNG", "WEBP")
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


@dataclass(frozen=True)
class ImageFolder:
    """`sizes` has each picture's upright width and height, by its relative path. `other_files` are no pictures."""

    folder: Path
    sizes: dict[str, tuple[int, int]]
    other_files: list[str]


def files_in(folder: Path) -> Iterator[Path]:
    seen = set()

    def refuse(error: OSError) -> None:
        raise BadInput(f"cannot read the pictures in {error.filename}: {error.strerror}")

    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(root))
        shown = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in shown if os.path.realpath(Path(root, name)) not in seen]
        yield from (Path(root, name) for name in sorted(names))


def _size(path: Path) -> tuple[int, int] | None:
    """None if the file is no picture."""
    too_large = BadInput(f"{path} has over {MOST_PIXELS // 10**6} megapixels, which is the limit; shrink or remove it")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as picture:
            width, height = picture.size
            if width * height > MOST_PIXELS:
                raise too_large
            picture.draft(None, (1, 1))  # a JPEG is then decoded small, which still reads all of it
            picture.load()
            return (height, width) if picture.getexif().get(ExifTags.Base.Orientation) in _TURNED else (width, height)
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError:
        raise too_large from None
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"cannot read the picture {path}: {one_line(error)}; replace or remove it") from error


def read(folder: Path) -> ImageFolder:
    sizes = {path.relative_to(folder).as_posix(): _size(path) if path.is_file() else None for path in files_in(folder)}
    pictures = {name: size for name, size in sizes.items() if size}
    if not pictures:
        raise BadInput(f"{folder} holds no JPEG, PNG or WebP picture")
    return ImageFolder(folder, pictures, [name for name in sizes if name not in pictures])
