"""Which files in a reports folder are ours. The user may keep others there, which are never replaced or removed."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from harness.core.errors import BadInput

# How every page of ours begins. One that withholds the user's own text and pictures says so.
_OURS = re.compile(rb"<!doctype html>.*script-src 'sha256-.*\xc2\xb7 torchderby</title>", re.DOTALL)
_PUBLIC = b'<meta name="generator" content="torchderby, public">'
_HEAD_BYTES = 1 << 16
_RUN_ID = re.compile(r"[0-9]{8}T[0-9]{6}Z-[0-9a-f]{6}")
_BESIDE_A_PAGE = re.compile(r"([\w-]+-)?(cases\.csv|cases\.parquet|samples\.parquet|logs/[\w-]+\.txt)")
FIGURES = ("speedups", "calls", "sweep", "history")
FIGURE_FORMATS = ("png", "pdf", "svg")
FIGURE_MARK = "drawn by torchderby"  # in a figure's metadata


def _head(page: Path) -> bytes:
    with suppress(OSError):
        if not page.is_symlink():
            with page.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""


def is_our_page(page: Path) -> bool:
    return bool(_OURS.match(_head(page)))


def _clash(path: Path) -> BadInput:
    return BadInput(f"{path} was not written by torchderby, and would be replaced; move it, or give another --reports")


def require_free(reports: Path, pages: Iterable[str]) -> None:
    """Raises `BadInput` unless each of these pages is ours, or can be created."""
    for page in (reports / name for name in pages):
        if (page.exists() or page.is_symlink()) and not is_our_page(page):
            raise _clash(page)
        if blocking := next((one for one in page.parents if one.exists() and not one.is_dir()), None):
            raise _clash(blocking)


def require_own_folder(folder: Path, page: str) -> None:
    """Raises `BadInput` unless the folder is empty, or `page` in it is ours."""
    require_free(folder, [page])
    if not (folder / page).exists() and (other := next(folder.glob("*"), None)):
        raise _clash(other)


def require_free_for_run(folder: Path) -> None:
    """Downloads are ours if they lie beside our page, or beside our table of the rows."""
    require_free(folder, ["index.html", "changes.html"])
    tables = (file for file in folder.glob("*cases.parquet") if file.is_file())
    ours = (folder / "index.html").exists() or any(b"format_version" in table.read_bytes() for table in tables)
    if not ours and (theirs := downloads_in(folder)):
        raise _clash(theirs[0])


def downloads_in(folder: Path) -> list[Path]:
    """The files that we write beside a run's page."""
    files = (*folder.glob("*"), *folder.glob("*logs/*"))
    return [file for file in files if file.is_file() and _BESIDE_A_PAGE.fullmatch(file.relative_to(folder).as_posix())]


def _is_our_figure(file: Path) -> bool:
    return file.is_file() and not file.is_symlink() and FIGURE_MARK.encode() in file.read_bytes()


def require_free_for_figure(file: Path) -> None:
    if (file.exists() or file.is_symlink()) and not _is_our_figure(file):
        raise _clash(file)


def _figures_in(folder: Path) -> list[Path]:
    files = (folder / f"{kind}.{extension}" for kind in FIGURES for extension in FIGURE_FORMATS)
    return list(filter(_is_our_figure, files))


def remove(files: Iterable[Path], reports: Path) -> None:
    """Remove the files, and the folders that this leaves empty."""
    for file in list(files):
        file.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in (one for one in file.parents if reports in one.parents):
                folder.rmdir()


def outdated(reports: Path, pages: Collection[str], runs: Collection[str], private: bool) -> Iterator[Path]:
    """Our files that the site with these `pages` must not keep.

    A page that `report` or `compare` drew stays while all its runs do, unless it shows what the site withholds.
    """
    stored = set(_RUN_ID.findall(" ".join(runs)))
    for pattern in ("*.html", "*/index.html", "*/changes.html", "history/*/*.html"):
        for page in reports.glob(pattern):
            name = page.relative_to(reports).as_posix()
            if name in pages or page.parent.is_symlink() or not is_our_page(page):
                continue
            asked_for = re.search(r"-and-\w+/index\.html$|^[\w-]+-to-[\w-]+\.html$", name)
            if asked_for and (private or _PUBLIC in _head(page)):
                if set(_RUN_ID.findall(page.read_text(encoding="utf-8", errors="replace"))) <= stored:
                    continue
            elif not asked_for and not name.startswith("history/") and not _RUN_ID.match(name):
                continue  # a copy that the user made
            if page.name == "index.html":
                yield from downloads_in(page.parent) + _figures_in(page.parent)
            yield page
