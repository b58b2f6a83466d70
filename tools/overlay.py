"""Lay torchderby over an environment without changing it. Run this with that environment's Python.

The overlay is a venv that sees the environment's packages, and holds only what the harness needs beyond them. It never
gets a compiler, so those that race are the environment's own. Its one argument is the overlay's folder.
"""

import json
import re
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_COMPILERS = re.compile(r"torch|torchvision|onnxruntime(-gpu)?|apache-tvm(-ffi)?")


def _name(requirement: str) -> str:
    return re.sub(r"[_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def lacking(requirements: list[str], installed: dict[str, str]) -> list[str]:
    return [one for one in requirements if _name(one) not in installed and not _COMPILERS.fullmatch(_name(one))]


def _build(folder: Path, sites: list[str], installed: dict[str, str], needed: list[str]) -> None:
    def pip(*arguments: str) -> None:
        subprocess.run([folder / "bin" / "python", "-m", "pip", "--quiet", *arguments], check=True, stdout=sys.stderr)

    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    if (packages / "setuptools").exists():  # it came with pip, and would hide the environment's
        pip("uninstall", "--yes", "setuptools")
    pip("install", "--no-deps", "--editable", str(ROOT))
    lines = [f"import site; site.addsitedir({site!a})\n" for site in sites]
    # A conda environment has its own C++ library. A wheel of ours would load the system's, which may be too old for it.
    lines += [f"import ctypes; ctypes.CDLL({str(file)!a})\n" for file in Path(sys.prefix).glob("lib/libstdc++.so.6")]
    (packages / "beneath.pth").write_text("".join(lines))
    if needed:
        # Held to the versions beneath, pip can only add packages, and never hide one behind a newer copy.
        pins = (f"{name}==={version}\n" for name, version in installed.items() if name not in ("pip", "torchderby"))
        (folder / "beneath.txt").write_text("".join(pins))
        pip("install", "--no-warn-conflicts", "--constraint", str(folder / "beneath.txt"), *needed)


def main(folder: Path) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036  # this is the user's Python
        sys.exit(f"{sys.executable} is Python {sys.version.split()[0]}, and torchderby needs 3.11 or later")
    import tomllib

    found = reversed([package.metadata for package in metadata.distributions()])  # the first on the path wins
    installed = {_name(entry["Name"]): entry["Version"] for entry in found if "Name" in entry}
    if "torch" not in installed:
        sys.exit(f"{sys.executable} has no torch; first install there the version to be timed")
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    needed = lacking(tomllib.loads(project)["project"]["dependencies"], installed)
    sites = [entry for entry in sys.path if entry.endswith("-packages")]
    # A new nightly of a compiler shows through by itself.
    others = {name: version for name, version in installed.items() if not _COMPILERS.fullmatch(name)}
    stamp, wanted = folder / "stamp.json", json.dumps([sys.version, str(ROOT), project, sites, others], sort_keys=True)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Laying torchderby and {len(needed)} libraries over {sys.prefix}", file=sys.stderr)
        try:
            _build(folder, sites, installed, needed)
        except subprocess.CalledProcessError:
            sys.exit(f"could not add what torchderby needs beside the packages of {sys.prefix}; the reason is above")
        stamp.write_text(wanted)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
