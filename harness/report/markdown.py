"""A comparison for a pull request or a job's summary, in GitHub's Markdown."""

import html
import re
from collections.abc import Iterator, Sequence

from harness.report import cells, changes
from harness.results.compare.outcome import Comparison

_UNSEEN = "&#8203;"  # a space of no width, which stops GitHub from making a mention or a link


def text(words: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$]|^[#=+-](?![0-9.]+%)", r"\\\g<0>", cells.printable(words))
    return re.sub(r"@|#(?=\d)|:(?=//|\w+:)|\bwww(?=\.)", rf"\g<0>{_UNSEEN}", html.escape(escaped, quote=False))


def _line(row: Sequence[str]) -> str:
    return f"| {' | '.join(map(text, row))} |"


def _table(table: changes.Table) -> str:
    rule = "|" + "---|" * table.text_columns + "--:|" * (len(table.headings) - table.text_columns)
    return "\n".join([_line(table.headings), rule, *map(_line, table.rows)])


def _blocks(comparison: Comparison) -> Iterator[str]:
    yield f"### {text(changes.headline(comparison))}"
    yield text(f"From {comparison.old.id} to {comparison.new.id}.")
    yield from (f"> **Warning:** {text(warning)}" for warning in comparison.warnings)
    yield "\n".join(
        f"- {text(sentence)}" + (f" [torch's commits]({link})" if link else "")
        for sentence, link in changes.details(comparison)
    )
    for index, table in enumerate(changes.tables(comparison)):
        yield f"<details><summary>{table.title}</summary>\n\n{_table(table)}\n\n</details>" if index else _table(table)
    yield from map(text, changes.method(comparison))
    for command in changes.bisect_commands(comparison):
        yield f"To find the release:\n\n    {cells.printable(command)}"


def of(comparison: Comparison) -> str:
    return "\n\n".join(filter(None, _blocks(comparison)))
