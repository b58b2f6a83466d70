"""The most data that a run takes. Every example is read and compared, so more is refused before it is read."""

from pathlib import Path

from harness.core.errors import BadInput

MOST_EXAMPLES = 200_000
MOST_TEXT_BYTES = 250_000_000  # in one file of texts or labels
MOST_CHARACTERS = 1_000_000  # in one text


def require_few_examples(count: int, path: Path) -> None:
    """Raise `BadInput` if this many examples, which were counted in the file or folder `path`, are too many."""
    if count > MOST_EXAMPLES:
        raise BadInput(f"{path} has more than {MOST_EXAMPLES:,} examples, which is the limit; give a sample of them")
