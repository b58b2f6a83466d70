"""Formats a comparison of two runs in GitHub's Markdown, for a pull request or the summary of a CI job."""

import html
import re
from collections.abc import Iterator, Sequence

from harness.report import cells, changes
from harness.results.compare.outcome import Comparison

_ZERO_WIDTH_SPACE = "&#8203;"  # stops GitHub from making a mention or a link


def text(words: str) -> str:
    """Escape text so that GitHub shows it literally, and makes no markup, mention, link or emoji of it."""
    escaped = re.sub(r"[\\`*_\[\]|~$]|^[#=+-](?![0-9.]+%)", r"\\\g<0>", cells.printable(words))
    return re.sub(
        r"@|#(?=\d)|:(?=//|\w+:)|\bwww(?=\.)", rf"\g<0>{_ZERO_WIDTH_SPACE}", html.escape(escaped, quote=False)
    )


def _table_row(row: Sequence[str]) -> str:
    return f"| {' | '.join(map(text, row))} |"


def _table(table: changes.Table) -> str:
    rule = "|" + "---|" * table.text_columns + "--:|" * (len(table.headings) - table.text_columns)
    return "\n".join([_table_row(table.headings), rule, *map(_table_row, table.rows)])


def _blocks(comparison: Comparison) -> Iterator[str]:
    """Yield the document's heading, paragraphs and tables. Every table but the first is collapsed."""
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
    if acceptance := changes.acceptance(comparison):
        lines = "\n".join(f"    {cells.printable(line)}" for line in acceptance.split("\n"))
        yield f"To accept these changes, put this in the file of `--expected`:\n\n{lines}"
    for command in changes.bisect_commands(comparison):
        yield f"To find the release:\n\n    {cells.printable(command)}"


def of(comparison: Comparison) -> str:
    """Return the comparison as a Markdown document."""
    return "\n\n".join(filter(None, _blocks(comparison)))
