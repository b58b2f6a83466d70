"""Tells torchderby's files in a reports folder from the user's files, which are never replaced or removed."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from harness.core.errors import BadInput

# Every page of ours begins like this.
_OUR_PAGE = re.compile(rb"<!doctype html>.*script-src 'sha256-.*\xc2\xb7 torchderby</title>", re.DOTALL)
# A page that leaves out the user's own text and images has this tag.
_PUBLIC_TAG = b'<meta name="generator" content="torchderby, public">'
_HEAD_BYTES = 1 << 16
_RUN_ID = re.compile(r"[0-9]{8}T[0-9]{6}Z-[0-9a-f]{6}")
_DOWNLOAD_NAME = re.compile(r"([\w-]+-)?(cases\.csv|cases\.parquet|samples\.parquet|logs/[\w-]+\.txt)")
FIGURES = ("speedups", "calls", "sweep", "history")
FIGURE_FORMATS = ("png", "pdf", "svg")
FIGURE_MARK = "drawn by torchderby"  # in a figure's metadata


def _head(page: Path) -> bytes:
    """Return the start of the file, or nothing if it is a symbolic link or cannot be read."""
    with suppress(OSError):
        if not page.is_symlink():
            with page.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""


def is_our_page(page: Path) -> bool:
    return bool(_OUR_PAGE.match(_head(page)))


def _clash(path: Path) -> BadInput:
    return BadInput(f"{path} was not written by torchderby, and would be replaced; move it, or give another --reports")


def require_free(reports: Path, pages: Iterable[str]) -> None:
    """Raise `BadInput` unless each page is ours or can be created."""
    for page in (reports / name for name in pages):
        if (page.exists() or page.is_symlink()) and not is_our_page(page):
            raise _clash(page)
        if blocking := next((parent for parent in page.parents if parent.exists() and not parent.is_dir()), None):
            raise _clash(blocking)


def require_own_folder(folder: Path, page: str) -> None:
    """Raise `BadInput` unless the folder is empty or contains our page named `page`."""
    require_free(folder, [page])
    if not (folder / page).exists() and (users_file := next(folder.glob("*"), None)):
        raise _clash(users_file)


def require_free_for_run(folder: Path) -> None:
    """Raise `BadInput` if writing a run's pages and downloads into the folder would replace a file of the user's.

    Downloads carry no mark. They count as ours if the folder has our page or our parquet table of rows.
    """
    require_free(folder, ["index.html", "changes.html"])
    tables = (file for file in folder.glob("*cases.parquet") if file.is_file())
    is_our_folder = (folder / "index.html").exists() or any(b"format_version" in table.read_bytes() for table in tables)
    if not is_our_folder and (users_files := downloads_in(folder)):
        raise _clash(users_files[0])


def downloads_in(folder: Path) -> list[Path]:
    """Return the files in the folder that are named like the tables and logs beside a run's page."""
    files = (*folder.glob("*"), *folder.glob("*logs/*"))
    return [file for file in files if file.is_file() and _DOWNLOAD_NAME.fullmatch(file.relative_to(folder).as_posix())]


def _is_our_figure(file: Path) -> bool:
    return file.is_file() and not file.is_symlink() and FIGURE_MARK.encode() in file.read_bytes()


def require_free_for_figure(file: Path) -> None:
    """Raise `BadInput` if the file exists and is not a figure of ours."""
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
            for folder in (parent for parent in file.parents if reports in parent.parents):
                folder.rmdir()


def outdated(reports: Path, pages: Collection[str], runs: Collection[str], private: bool) -> Iterator[Path]:
    """Yield our files that do not belong to a site with these `pages` and these ids of `runs`.

    A side-by-side page from `report` or a comparison from `compare` is kept as long as all its runs are stored. Such a
    page is not kept if it is private and the site is public.
    """
    stored_ids = set(_RUN_ID.findall(" ".join(runs)))
    for pattern in ("*.html", "*/index.html", "*/changes.html", "history/*/*.html"):
        for page in reports.glob(pattern):
            name = page.relative_to(reports).as_posix()
            if name in pages or page.parent.is_symlink() or not is_our_page(page):
                continue
            is_from_other_command = re.search(r"-and-\w+/index\.html$|^[\w-]+-to-[\w-]+\.html$", name)
            if is_from_other_command and (private or _PUBLIC_TAG in _head(page)):
                if set(_RUN_ID.findall(page.read_text(encoding="utf-8", errors="replace"))) <= stored_ids:
                    continue
            elif not is_from_other_command and not name.startswith("history/") and not _RUN_ID.match(name):
                continue  # the user saved a copy of one of our pages under another name
            if page.name == "index.html":
                yield from downloads_in(page.parent) + _figures_in(page.parent)
            yield page
