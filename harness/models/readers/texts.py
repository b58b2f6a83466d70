"""Read texts, and turn them into tokens with the model's tokeniser."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput
from harness.core.model_spec import GENERATE
from harness.core.workload import Workload
from harness.data import label_tables, limits, tables, texts
from harness.data.labels import Labels
from harness.data.texts import Text
from harness.models.readers.reader import Fit, SavedReading, Source, content_hash, is_table
from harness.models.readers.sequences import LibraryReader, Padding, input_axes

_PADDED_TOKENS = 16  # An empty text is padded to this length, which is more than any tokeniser's special tokens take.
_MAIN_WITH_PROMPTS = """\
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--prompt", choices=list(filter(None, PROMPTS)), help="put the model's prompt of this name first")
parser.add_argument("texts", nargs="+", metavar="TEXT")
given = parser.parse_args()
lines = ({"text": text, **predict(text, given.prompt)} for text in given.texts)"""


def _most_tokens(workload: Workload, built_for: int, fit: Fit) -> int:
    """Return the number of tokens at which the model's own pipeline cuts a text. It never cuts a prompt.

    `built_for` is a length that the model is known to take, such as that of `--dim`.
    """
    if fit.is_fixed:
        return built_for
    own_maximum = None if workload.task == GENERATE else getattr(workload.tokenizer, "model_max_length", None)
    return min(max(int(own_maximum or texts.UNCUT), built_for), texts.UNCUT)


class Texts(LibraryReader):
    """Reads texts. A .txt file in a folder is one text, and a .txt file given by itself has a text on each line."""

    noun = "text"
    file_noun = "file of texts"
    maker = "tokeniser"
    saved_modules = ("harness.data.texts", "harness.data.lengths")
    saved_operand = "TEXT"
    saved_key = "text"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        if workload.tokenizer is None:
            remedy = (
                "give --data its recordings"
                if workload.processor
                else "return a Workload with a tokenizer from a FILE.py"
            )
            raise BadInput(f"it has no tokeniser for texts; {remedy}")
        self._unread_headings: list[str] = []
        self._tokenizer = workload.tokenizer
        self._most = _most_tokens(workload, self._example_length, source.fit)

    @staticmethod
    def preprocess_of(workload: Workload, may_guess: bool = True) -> Any:
        return workload.tokenizer

    def _in_table(self, file: str) -> dict[str, Text]:
        table = tables.read(self._folder / file)
        if table.has_pairs != (self.source.modality == "pairs"):
            raise BadInput(f"of {self.source.files[0]} and {file}, only one holds pairs of texts; give either alone")
        self._unread_headings += table.unread_headings()
        return tables.texts(table)

    @cached_property
    def _texts(self) -> dict[str, Text]:
        """Return every text, by the name that messages and labels use for it."""
        files = self.source.files
        if self.source.is_one_file:
            return self._in_table(files[0])
        by_name: dict[str, Text] = {}
        for file in files:
            if not file.lower().endswith(".txt"):
                by_name |= {f"{file}, {line}": text for line, text in self._in_table(file).items()}
            elif text := "\n".join(tables.lines(self._folder / file).values()):
                by_name[file] = text
            limits.require_few_examples(len(by_name), self._folder)
        return by_name

    def _prompted(self, name: str) -> Text:
        return texts.prompted(self._texts[name], self._workload.prompt)

    @staticmethod
    def can_fix_length(workload: Workload) -> bool:
        return workload.task != GENERATE

    @staticmethod
    def padding_of(workload: Workload) -> Padding:
        assert workload.tokenizer is not None
        left = getattr(workload.tokenizer, "padding_side", None) == "left"
        with suppress(Exception):  # Zeros are tried for a tokeniser that cannot pad an empty text.
            produced = texts.tokenised(workload.tokenizer, "", _PADDED_TOKENS, is_fixed=True)
            values = {name: int(tokens[0][0 if left else -1]) for name, tokens in produced.items()}
            return Padding(values | {input_axes(workload).main: values["input_ids"]}, left)
        return Padding({}, left)

    def scan(self, remarks: list[str]) -> dict[str, str]:
        joined = {name: "\0".join(texts.parts(text)) for name, text in self._texts.items()}
        if long := next((name for name, text in joined.items() if len(text) > limits.MOST_CHARACTERS), None):
            raise BadInput(
                f"the text of {long} is beyond the limit of {limits.MOST_CHARACTERS:,} characters; shorten it"
            )
        lengths = [texts.length(self._tokenizer, self._prompted(name)) for name in joined]
        if texts.UNCUT in lengths:
            raise BadInput(
                f"its tokeniser makes {texts.UNCUT:,} tokens or more of one text; "
                "shorten that text, or have the tokeniser pad only when it is called with padding"
            )
        if cut := sum(length > self._most for length in lengths):
            remarks.append(
                f"The model itself takes {self._most:,} tokens, so {cut:,} of the {self.noun}s are cut to that."
            )
        if self._unread_headings:
            remarks.append(
                f"The column {self._unread_headings[0]!r} is not read; for pairs of texts, "
                "call the two columns 'query' and 'passage'."
            )
        return {name: content_hash(text.encode(errors="replace")) for name, text in joined.items()}

    def produce(self, name: str) -> dict[str, Any]:
        return texts.tokenised(self._tokenizer, self._prompted(name), self._most, self.source.fit.is_fixed)

    def labels(self, path: Path, names: list[str], is_the_data: bool, roles: Sequence[str]) -> Labels:
        """Read the labels. A table may identify an example by its text."""
        if is_table(path):
            source = self._folder / self.source.files[0] if self.source.is_one_file else None
            return label_tables.read(path, names, self._texts, source, roles)
        return super().labels(path, names, is_the_data, roles)

    @classmethod
    def saved_reading(cls, workload: Workload, least: Sequence[int], most: Sequence[int], fit: Fit) -> SavedReading:
        lines = ["inputs = as_inputs(texts.tokenised(preprocess, argument))"]
        if (own_maximum := _most_tokens(workload, most[-1], fit)) == most[-1]:
            lines = [
                f"lengths.report_cut(texts.length(preprocess, argument), {own_maximum}, 'tokens')",
                f"inputs = as_inputs(texts.tokenised(preprocess, argument, {own_maximum}, is_fixed={fit.is_fixed}))",
            ]
        definitions = cls._saved_inputs(workload, least, most, fit, "tokens")
        if not (workload.prompt or workload.named_prompts):
            return SavedReading("\n".join(lines), cls._line_for_each_argument(), definitions)
        prompts = {None: workload.prompt} | dict(workload.named_prompts)
        return SavedReading(
            code="\n".join(["argument = texts.prompted(argument, PROMPTS[prompt])", *lines]),
            main=_MAIN_WITH_PROMPTS,
            definitions=f"PROMPTS = {prompts!a}\n\n\n{definitions}",
            parameters="argument, prompt=None",
        )
