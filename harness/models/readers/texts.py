"""Read texts, and turn them into tokens with the model's tokeniser."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput
from harness.core.workload import Workload
from harness.data import label_tables, tables, texts
from harness.data.labels import Labels
from harness.models.readers.reader import SAVED_INPUTS, Batch, Reader, Source, content_hash, is_table, saved_batch


class Texts(Reader):
    """Reads texts. A .txt file in a folder is one text, and a .txt file given by itself has a text on each line."""

    noun = "text"
    file_noun = "file of texts"
    pads = True
    saved_module = "harness.data.texts"
    saved_operand = "TEXT"
    saved_key = "text"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        if workload.tokenizer is None:
            raise BadInput("it has no tokeniser for texts; return a Workload with a tokenizer from a FILE.py")
        self._tokenizer = workload.tokenizer
        self._length = self._example[source.inputs.index("input_ids") if "input_ids" in source.inputs else 0].shape[-1]

    @staticmethod
    def preprocess_of(workload: Workload, may_guess: bool = True) -> Any:
        return workload.tokenizer

    @cached_property
    def _texts(self) -> dict[str, str]:
        """Return every text, by the name that messages and labels use for it."""
        files = self._source.files
        if self._source.is_one_file:
            return tables.texts(self._folder / files[0])
        by_name: dict[str, str] = {}
        for file in files:
            if not file.lower().endswith(".txt"):
                by_name |= {f"{file}, {line}": text for line, text in tables.texts(self._folder / file).items()}
            elif text := "\n".join(tables.lines(self._folder / file).values()):
                by_name[file] = text
        return by_name

    def scan(self, remarks: list[str]) -> dict[str, str]:
        options = {"truncation": True, "max_length": self._length + 1}
        lengths = (len(self._tokenizer([text], **options)["input_ids"][0]) for text in self._texts.values())
        too_long = sum(length > self._length for length in lengths)
        remark = f"The {len(self._texts):,} texts are padded to {self._length} tokens"
        remarks.append(remark + (f", and {too_long:,} longer texts are truncated." if too_long else "."))
        return {name: content_hash(text.encode(errors="replace")) for name, text in self._texts.items()}

    def batch(self, names: Sequence[str]) -> Batch:
        batch_texts = [self._texts[name] for name in self._filled(names)]
        return self._from_library(
            texts.tokenised(self._tokenizer, batch_texts, self._length, self._length), "tokeniser"
        )

    def labels(self, path: Path, names: list[str], is_the_data: bool) -> Labels:
        """Read the labels. A table may identify an example by its text."""
        if is_table(path):
            return label_tables.read(path, names, self._texts)
        return super().labels(path, names, is_the_data)

    @staticmethod
    def saved_code(workload: Workload, least: Sequence[int], most: Sequence[int]) -> str:
        batch = saved_batch("argument", least)
        return f"produced = texts.tokenised(preprocess, {batch}, least={least[-1]}, most={most[-1]})\n{SAVED_INPUTS}"
