"""Read sound files, and prepare them with the model's processor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput, one_line
from harness.core.workload import Workload
from harness.data import sounds
from harness.models.readers.reader import SAVED_INPUTS, Batch, Reader, Source, saved_batch


class Sounds(Reader):
    noun = "recording"
    file_noun = "sound file"
    pads = True
    saved_module = "harness.data.sounds"
    saved_packages = ("scipy", "soundfile")
    saved_operand = "SOUND"
    saved_key = "sound"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        if workload.processor is None:
            raise BadInput("it has no processor for sound; return a Workload with a processor from a FILE.py")
        self._processor = workload.processor
        first = self._example[0]
        # A first input with two axes is the waveform itself, so the processor must be told its length. The processor
        # pads any other input, such as a spectrogram, to a fixed length by default.
        self._lengths = (first.shape[1], first.shape[1]) if first.ndim == 2 else None

    @staticmethod
    def preprocess_of(workload: Workload, may_guess: bool = True) -> Any:
        return workload.processor

    def _read(self, name: str) -> Any:
        try:
            return sounds.read(self._folder / name, self._processor.sampling_rate)
        except ModuleNotFoundError as error:
            raise BadInput("reading sound needs soundfile; install torchderby's 'hf' extra") from error
        except (RuntimeError, ValueError) as error:
            raise BadInput(f"cannot read {self._folder / name}: {one_line(error)}; replace or remove it") from error

    def scan(self, remarks: list[str]) -> dict[str, str]:
        lengths = [len(self._read(name)) for name in self._source.files]
        if self._lengths and (cut := sum(length > self._lengths[1] for length in lengths)):
            remarks.append(
                f"{cut:,} recordings are cut to {self._lengths[1]:,} samples; --dim length=N sets the length."
            )
        return super().scan(remarks)

    def batch(self, names: Sequence[str]) -> Batch:
        waves = list(map(self._read, self._filled(names)))
        return self._from_library(sounds.processed(self._processor, waves, self._lengths), "processor")

    @staticmethod
    def saved_code(workload: Workload, least: Sequence[int], most: Sequence[int]) -> str:
        lengths = (least[1], most[1]) if len(least) == 2 else None
        return (
            "wave = sounds.read(argument, preprocess.sampling_rate)\n"
            f"produced = sounds.processed(preprocess, {saved_batch('wave', least)}, {lengths})\n{SAVED_INPUTS}"
        )
