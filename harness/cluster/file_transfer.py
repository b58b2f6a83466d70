"""Find the user's files that a model needs, and copy them to a node.

On the node, each file keeps its absolute path under one root folder, so that relative paths between files still work.
"""

import ast
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harness.core import user_code
from harness.models.readers import data_files
from harness.runner.options.backend_spec import names_a_file
from harness.runner.planning.cases import LoadedModel

Piece = tuple[str, bytes | None]  # a file's path with the next block of its content, or a folder's path with None
_CHUNK_BYTES = 32 << 20
# These variables name folders of downloads, which are not sent: nodes download their own, and they may hold a token.
_DOWNLOAD_VARIABLES = ("HF_HOME", "TORCH_HOME")


def python_path() -> list[str]:
    """Return the entries of PYTHONPATH as absolute paths."""
    return [str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _is_visible_relative(path: Path) -> bool:
    """Return whether the path is relative, and has no hidden file or folder in it."""
    return not path.is_absolute() and not any(part.startswith(".") and part != ".." for part in path.parts)


def _import_candidates(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield every path that an import statement in the file could refer to, whether or not the path exists.

    The source is searched because an import inside a function may not have run while the model was loaded.
    """
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for parts in (f"{package}.{alias.name}".strip(".").split(".") for alias in node.names):
                for root in file.parents[level - 1 : level] if level else roots:
                    for stem in (root.joinpath(*parts[: count + 1]) for count in range(len(parts))):
                        yield from (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")


def _with_imported(sources: Iterable[Path], roots: Sequence[Path]) -> set[Path]:
    """Return the source files, and all the user's files that they may import directly or indirectly."""
    files = set(pending := list(sources))
    while pending:
        if (file := pending.pop()).suffix.lower() == ".py":
            with suppress(SyntaxError, ValueError, OSError):
                imported = {
                    Path(os.path.normpath(path))
                    for path in _import_candidates(file, roots)
                    if user_code.is_user_code(str(path))
                }
                pending += imported - files
                files |= imported
    return files


def _contents(path: Path) -> Iterator[Path]:
    """Yield the path, and if it is a folder, everything in it that is not hidden."""
    if path.is_dir():
        yield from (entry for entry in path.rglob("*") if _is_visible_relative(entry.relative_to(path)))
    yield path


def of_model(models: Sequence[LoadedModel], folder: Path, scratch: Path) -> list[Path]:
    """Return the paths that a node needs to run a model. `models` holds that model at each of its configurations.

    The paths are the code of the model and of its backends, its weights and labels, and the files that it read from the
    user's folders while it loaded. `folder` is the working directory, and `scratch` is torchderby's temporary folder,
    from which nothing that was read is sent.
    """
    spec = models[0].spec
    config = models[0].config
    entry_files = [Path(file) for file in (spec.file, *(backend.file for backend in config.backends)) if file]
    roots = [folder, *(file.parent for file in entry_files), *map(Path, python_path())]
    paths = _with_imported([*entry_files, *(Path(file) for model in models for file in model.info.code_files)], roots)
    excluded = [Path(path) for path in (scratch, spec.data_path, *map(os.environ.get, _DOWNLOAD_VARIABLES)) if path]
    for file in {Path(file) for model in models for file in model.info.read_files} if spec.file else ():
        in_user_folder = any(
            file.is_relative_to(root) and _is_visible_relative(file.relative_to(root)) for root in roots
        )
        if in_user_folder and not any(map(file.is_relative_to, excluded)):
            paths.add(file)
    libraries = (value for name, value in config.options.items() if names_a_file(name))
    for path in {*config.files, *libraries} - {spec.data_path, spec.labels}:
        paths.update(_contents(Path(path)))
    if spec.labels:  # If the labels are a folder, only the names of its subfolders are needed.
        paths.update([Path(spec.labels), *filter(Path.is_dir, _contents(Path(spec.labels)))])
    return sorted({folder, *paths})


def examples(path: str, only_images: bool) -> list[Path]:
    """Return the files under `--data` or `--images` that hold examples."""
    listing = data_files.find(Path(path), only_images)
    return [listing.folder / name for name in listing.files]


def _pieces(path: Path) -> Iterator[Piece]:
    if path.is_dir():
        yield str(path), None
        return
    with path.open("rb") as file:
        yield str(path), file.read(_CHUNK_BYTES)
        while block := file.read(_CHUNK_BYTES):
            yield str(path), block


def chunks(paths: Iterable[Path]) -> Iterator[list[Piece]]:
    """Split the files into chunks, so that each side holds one chunk at a time."""
    chunk: list[Piece] = []
    size = 0
    for piece in (
        piece for path in {os.path.normpath(path): path for path in paths}.values() for piece in _pieces(path)
    ):
        chunk.append(piece)
        if (size := size + len(piece[1] or b"")) >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk


def place(root: Path, path: str) -> str:
    """Return where the file with this absolute path is put on a node, under `root`."""
    return str(root / os.path.normpath(path).lstrip("/"))


def unpack(upload: Iterable[list[Piece]], root: Path) -> None:
    """Write the files and folders from these chunks under `root`."""
    started_files = set()
    for name, content in (piece for chunk in upload for piece in chunk):
        path = Path(place(root, name))
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is not None:
            with path.open("ab" if name in started_files else "wb") as file:
                file.write(content)
            started_files.add(name)
