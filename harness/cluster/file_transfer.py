"""The user's files that a model needs, on their way to a node. There they lie under one folder as they did under /."""

import ast
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harness.core import user_code
from harness.models.readers import data_files
from harness.runner.options.backend_spec import names_a_file
from harness.runner.planning.cases import LoadedModel

Piece = tuple[str, bytes | None]  # a path, and more of its content; None makes a folder
_CHUNK_BYTES = 32 << 20
_DOWNLOADS = ("HF_HOME", "TORCH_HOME")  # nodes fetch their own, and a token lies there too


def python_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _is_near(path: Path) -> bool:
    """Relative, and not hidden."""
    return not path.is_absolute() and not any(part.startswith(".") and part != ".." for part in path.parts)


def _imported_in(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """What it may import, since it may do so later."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for parts in (f"{package}.{alias.name}".strip(".").split(".") for alias in node.names):
                for root in file.parents[level - 1 : level] if level else roots:
                    for stem in (root.joinpath(*parts[: count + 1]) for count in range(len(parts))):
                        yield from (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")


def _with_imported(sources: Iterable[Path], roots: Sequence[Path]) -> set[Path]:
    found = set(pending := list(sources))
    while pending:
        if (file := pending.pop()).suffix.lower() == ".py":
            with suppress(SyntaxError, ValueError, OSError):
                named = {
                    Path(os.path.normpath(one)) for one in _imported_in(file, roots) if user_code.is_user_code(str(one))
                }
                pending += named - found
                found |= named
    return found


def _contents(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from (one for one in path.rglob("*") if _is_near(one.relative_to(path)))
    yield path


def of_model(models: Sequence[LoadedModel], folder: Path, scratch: Path) -> list[Path]:
    """Its files and its backends', its weights and labels, and what it read from their folders while it was loaded.

    `folder` is the working folder, and `scratch` is ours.
    """
    spec, config = models[0].spec, models[0].config
    named = [Path(file) for file in (spec.file, *(backend.file for backend in config.backends)) if file]
    roots = [folder, *(file.parent for file in named), *map(Path, python_path())]
    found = _with_imported([*named, *(Path(file) for model in models for file in model.info.code_files)], roots)
    apart = [Path(one) for one in (scratch, spec.data_path, *map(os.environ.get, _DOWNLOADS)) if one]
    for file in {Path(file) for model in models for file in model.info.read_files} if spec.file else ():
        near = any(file.is_relative_to(root) and _is_near(file.relative_to(root)) for root in roots)
        if near and not any(map(file.is_relative_to, apart)):
            found.add(file)
    libraries = (value for name, value in config.options.items() if names_a_file(name))
    for path in {*config.files, *libraries} - {spec.data_path, spec.labels}:
        found.update(_contents(Path(path)))
    if spec.labels:  # as a folder, it is its folders' names that count
        found.update([Path(spec.labels), *filter(Path.is_dir, _contents(Path(spec.labels)))])
    return sorted({folder, *found})


def examples(path: str, only_images: bool) -> list[Path]:
    """The files of --data or --images that hold examples."""
    found = data_files.find(Path(path), only_images)
    return [found.folder / name for name in found.files]


def _pieces(path: Path) -> Iterator[Piece]:
    if path.is_dir():
        yield str(path), None
        return
    with path.open("rb") as file:
        yield str(path), file.read(_CHUNK_BYTES)
        while block := file.read(_CHUNK_BYTES):
            yield str(path), block


def chunks(paths: Iterable[Path]) -> Iterator[list[Piece]]:
    """Of a size that neither end need hold more of than one."""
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
    return str(root / os.path.normpath(path).lstrip("/"))


def unpack(upload: Iterable[list[Piece]], root: Path) -> None:
    begun = set()
    for name, content in (piece for chunk in upload for piece in chunk):
        path = Path(place(root, name))
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is not None:
            with path.open("ab" if name in begun else "wb") as file:
                file.write(content)
            begun.add(name)
