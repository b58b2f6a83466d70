"""Write the middle of docs/reference/commands.md from the parsers and the options' schema."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from harness.cli import parsers
from harness.runner.options import schema
from harness.runner.options.option import COMMANDS, GROUPS, Option

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "commands.md"
_GENERATED = re.compile(r"(?<=<!-- python -m tools\.commands_page -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:].replace("%%", "%").replace("_", r"\_")


def _own_arguments(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    shared = {"help", "json", *(schema.taken_by(name))}
    for action in parser._actions:
        if action.dest not in shared and (action.dest != "models" or name == "run"):
            words = " ".join(filter(None, [*action.option_strings, action.metavar]))
            yield f"| `{words}` | {_sentence(action.help)} |"


def _command(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"## {name}\n\n{parser.description}\n"
    yield f"```text\n{parser.usage.replace('%(prog)s', f'torchderby {name}')}\n```\n"
    if arguments := list(_own_arguments(name, parser)):
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *arguments, ""])


def _option(option: Option) -> str:
    notes = [_sentence(option.help)]
    if option.commands != COMMANDS:
        notes.append(f"Only for {', '.join(f'`{name}`' for name in option.commands)}")
    if option.may_change_on_resume:
        notes.append("May change on resume")
    keyword = f"`{option.name}`" if "run" in option.commands else ""
    if option.name in schema.PER_MODEL:
        keyword += " †"
    flag = f"{option.flag} {option.placeholder}".strip()
    return f"| `{flag}` | {'. '.join(notes)} | {option.shown_default} | {keyword} |"


def _blocks() -> Iterator[str]:
    for name, parser in parsers.build()[1].items():
        yield from _command(name, parser)
    yield "## Shared options\n"
    yield (
        "These are the options of `run`, `check`, `explain`, `tune`, `calibrate` and `bisect`. The last column is the "
        "keyword of [`harness.run`](python.md).\nOne with † is also a key of a "
        "[suite file](../how-to/suites.md), which flags and keywords override.\n"
    )
    for group in GROUPS:
        rows = [_option(option) for option in schema.OPTIONS.values() if option.group == group]
        yield f"### {_sentence(group)}\n"
        yield "\n".join(["| Flag | Meaning | Default | Keyword |", "|---|---|---|---|", *rows, ""])


def page() -> str:
    return _GENERATED.sub(lambda _: "\n".join(["", *_blocks(), ""]), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
