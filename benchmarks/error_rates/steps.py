"""What the parts share."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.results.files import write_atomically

Once = Callable[[str, Callable[[], Any]], Any]  # a step's result, worked out unless it is stored already


def torchderby(folder: Path, *arguments: str, device: str | None = "cpu", module: str = "harness") -> dict[str, Any]:
    command = [sys.executable, "-m", module, *arguments, *(["--device", device] if device else []), "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1, 3):  # the last two are verdicts
        raise RuntimeError(done.stderr)
    answer: dict[str, Any] = json.loads(done.stdout)
    return answer


def run_parts(parts: Mapping[str, Callable[[Path, Once], Iterator[str]]], description: str, name: str) -> None:
    """A command line that prints the lines of the chosen parts. Their steps are kept in results/NAME."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument("--folder", type=Path, default=Path("results", name), help="delete it to start anew")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)

    def once(step: str, work: Callable[[], Any]) -> Any:
        if not (file := folder / f"{step}.json").exists():
            print(f"... {step}", file=sys.stderr, flush=True)
            write_atomically(file, json.dumps(work()))
        return json.loads(file.read_text())

    for part in arguments.parts or parts:
        for line in parts[part](folder, once):
            print(line, flush=True)
