"""Read pairs of texts, such as a query and a passage, which the model's tokeniser joins into one input."""

from collections.abc import Sequence

from harness.core.workload import Workload
from harness.models.readers.reader import Fit, SavedReading, content_hash
from harness.models.readers.texts import Texts

_MAIN = """\
first, *seconds = sys.argv[1:] if sys.argv[2:] else sys.exit(__doc__)
lines = ({"texts": [first, second], **predict((first, second))} for second in seconds)"""


class Pairs(Texts):
    """Reads a table that has a column for each text of a pair. Pairs with the same first text belong together."""

    noun = "pair"
    saved_operand = "QUERY PASSAGE"

    def queries(self) -> dict[str, str]:
        return {name: content_hash(pair[0].encode(errors="replace"))[:16] for name, pair in self._texts.items()}

    @classmethod
    def saved_reading(cls, workload: Workload, least: Sequence[int], most: Sequence[int], fit: Fit) -> SavedReading:
        return super().saved_reading(workload, least, most, fit)._replace(main=_MAIN)
