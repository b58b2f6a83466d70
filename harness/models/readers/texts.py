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
from harness.models.readers.reader import Fit, Source, content_hash, is_table
from harness.models.readers.sequences import LibraryReader, Padding, input_axes

_PADDED_TOKENS = 16  # An empty text is padded to this length, which is more than any tokeniser's special tokens take.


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
            raise BadInput("it has no tokeniser for texts; return a Workload with a tokenizer from a FILE.py")
        self._tokenizer = workload.tokenizer
        self._most = _most_tokens(workload, self._example_length, source.fit)

    @staticmethod
    def preprocess_of(workload: Workload, may_guess: bool = True) -> Any:
        return workload.tokenizer

    @cached_property
    def _texts(self) -> dict[str, str]:
        """Return every text, by the name that messages and labels use for it."""
        files = self.source.files
        if self.source.is_one_file:
            return tables.texts(self._folder / files[0])
        by_name: dict[str, str] = {}
        for file in files:
            if not file.lower().endswith(".txt"):
                by_name |= {f"{file}, {line}": text for line, text in tables.texts(self._folder / file).items()}
            elif text := "\n".join(tables.lines(self._folder / file).values()):
                by_name[file] = text
            limits.require_few_examples(len(by_name), self._folder)
        return by_name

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
        if long := next((name for name, text in self._texts.items() if len(text) > limits.MOST_CHARACTERS), None):
            raise BadInput(
                f"the text of {long} is beyond the limit of {limits.MOST_CHARACTERS:,} characters; shorten it"
            )
        lengths = [texts.length(self._tokenizer, text) for text in self._texts.values()]
        if texts.UNCUT in lengths:
            raise BadInput(
                f"its tokeniser makes {texts.UNCUT:,} tokens or more of one text; "
                "shorten that text, or have the tokeniser pad only when it is called with padding"
            )
        if cut := sum(length > self._most for length in lengths):
            remarks.append(f"The model itself takes {self._most:,} tokens, so {cut:,} of the texts are cut to that.")
        return {name: content_hash(text.encode(errors="replace")) for name, text in self._texts.items()}

    def produce(self, name: str) -> dict[str, Any]:
        return texts.tokenised(self._tokenizer, self._texts[name], self._most, self.source.fit.is_fixed)

    def labels(self, path: Path, names: list[str], is_the_data: bool) -> Labels:
        """Read the labels. A table may identify an example by its text."""
        if is_table(path):
            source = self._folder / self.source.files[0] if self.source.is_one_file else None
            return label_tables.read(path, names, self._texts, source)
        return super().labels(path, names, is_the_data)

    @classmethod
    def saved_code(cls, workload: Workload, least: Sequence[int], most: Sequence[int], fit: Fit) -> str:
        lines = ["produced = texts.tokenised(preprocess, argument)"]
        if (own_maximum := _most_tokens(workload, most[-1], fit)) == most[-1]:
            lines = [
                f"lengths.report_cut(texts.length(preprocess, argument), {own_maximum}, 'tokens')",
                f"produced = texts.tokenised(preprocess, argument, {own_maximum}, is_fixed={fit.is_fixed})",
            ]
        return "\n".join([*lines, cls._saved_inputs(workload, least, most, fit, "tokens")])
