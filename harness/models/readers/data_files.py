"""Find the files of --data or --images, and their modality, such as images or texts. This needs no model."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import BadInput
from harness.data import image_folder, tables
from harness.models.readers import MODALITIES

_BY_SUFFIX = {suffix: name for name, modality in MODALITIES.items() for suffix in modality.suffixes}


@dataclass(frozen=True)
class DataFiles:
    """The files that hold a user's examples. Their paths are relative to `folder`."""

    modality: str  # a key of `MODALITIES`
    folder: Path
    files: list[str]
    other_files: list[str]  # the files that are skipped
    is_one_file: bool = False
    images: image_folder.ImageFolder | None = None  # the images and their sizes, if the examples are images


def _image_files(folder: Path) -> DataFiles:
    images = image_folder.read(folder)
    return DataFiles("images", folder, list(images.sizes), images.other_files, images=images)


def _of_content(modality: str, file: Path) -> str:
    """Return the modality of a file whose suffix stands for this `modality`."""
    is_table = file.suffix.lower() in tables.SUFFIXES
    return "pairs" if is_table and tables.read(file).has_pairs else modality


def find(path: Path, only_images: bool) -> DataFiles:
    """Return the data files at `path`, which is a file or a folder.

    A folder has the modality of most of its files. Texts count only if there is nothing else, since text files may be
    notes or labels.
    """
    if only_images:
        return _image_files(path)
    suffixes = ", ".join(_BY_SUFFIX)
    if not path.is_dir():
        if (modality := _BY_SUFFIX.get(path.suffix.lower())) == "images":
            raise BadInput(f"{path} is a single image; give its folder")
        if modality is None:
            raise BadInput(
                f"--data {path} has an unknown file type; give a folder, or a file that ends in one of {suffixes}"
            )
        return DataFiles(_of_content(modality, path), path.parent, [path.name], [], is_one_file=True)
    names = [file.relative_to(path).as_posix() for file in image_folder.files_in(path) if file.name[0] != "."]
    modalities = {name: _BY_SUFFIX.get(Path(name).suffix.lower()) for name in names}
    counts = Counter(modality for modality in modalities.values() if modality)
    if not counts:
        raise BadInput(f"{path} holds no file of a known type: {suffixes}; --images takes images of any name")
    modality = max(counts, key=lambda candidate: (candidate != "texts", counts[candidate]))
    if modality == "images":
        return _image_files(path)
    files = [name for name in names if modalities[name] == modality]
    if modality == "texts":  # Each .txt file is an example, and a table beside such files holds their labels.
        files = [name for name in files if name.lower().endswith(".txt")] or files
    return DataFiles(_of_content(modality, path / files[0]), path, files, sorted(set(names) - set(files)))
