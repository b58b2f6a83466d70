"""Find the files of --data or --images, and what kind of examples they hold. It needs no model."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import BadInput
from harness.data import image_folder, tables

_SUFFIXES = {
    "pictures": (".jpg", ".jpeg", ".png", ".webp"),
    "tensors": (".npz", ".npy", ".safetensors", ".pt", ".pth"),
    "sounds": (".wav", ".flac", ".ogg", ".mp3"),
    "texts": (".txt", *tables.SUFFIXES),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}


@dataclass(frozen=True)
class DataFiles:
    """`files` are paths from `folder`, and `other_files` are of no use. Only pictures have `sizes`."""

    kind: str  # pictures, tensors, sounds or texts
    folder: Path
    files: list[str]
    other_files: list[str]
    is_one_file: bool = False
    pictures: image_folder.ImageFolder | None = None


def _pictures(folder: Path) -> DataFiles:
    found = image_folder.read(folder)
    return DataFiles("pictures", folder, list(found.sizes), found.other_files, pictures=found)


def find(path: Path, only_pictures: bool) -> DataFiles:
    """A folder holds the kind that most of its files have. Texts count last, since they may be notes or labels."""
    if only_pictures:
        return _pictures(path)
    known = ", ".join(_KINDS)
    if not path.is_dir():
        if (kind := _KINDS.get(path.suffix.lower())) == "pictures":
            raise BadInput(f"{path} is one picture; give its folder")
        if kind is None:
            raise BadInput(f"--data {path} is of no known kind; it takes a folder, or one of {known}")
        return DataFiles(kind, path.parent, [path.name], [], is_one_file=True)
    names = [file.relative_to(path).as_posix() for file in image_folder.files_in(path) if file.name[0] != "."]
    kinds = {name: _KINDS.get(Path(name).suffix.lower()) for name in names}
    counts = Counter(kind for kind in kinds.values() if kind)
    if not counts:
        raise BadInput(f"{path} holds no file of a known kind: {known}; --images takes pictures of any name")
    kind = max(counts, key=lambda one: (one != "texts", counts[one]))
    if kind == "pictures":
        return _pictures(path)
    files = [name for name in names if kinds[name] == kind]
    if kind == "texts":  # each .txt file is one example, and a table beside them has their labels
        files = [name for name in files if name.lower().endswith(".txt")] or files
    return DataFiles(kind, path, files, sorted(set(names) - set(files)))
