"""Read sound files, and prepare them with the model's processor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput, one_line
from harness.core.workload import Workload
from harness.data import sounds
from harness.models import inputs
from harness.models.readers.reader import Fit, SavedReading, Source
from harness.models.readers.sequences import LibraryReader, Padding, input_axes


def _most_samples(workload: Workload, fixed_length: int | None) -> int | None:
    """Return the number of samples at which the model's own pipeline cuts a sound, as Whisper's does, or None."""
    processor = workload.processor
    return fixed_length or getattr(processor, "n_samples", None) or getattr(processor, "nb_max_samples", None)


class Sounds(LibraryReader):
    noun = "recording"
    file_noun = "sound file"
    maker = "processor"
    saved_modules = ("harness.data.sounds", "harness.data.lengths")
    saved_packages = ("scipy", "soundfile")
    saved_operand = "SOUND"
    saved_key = "sound"

    def __init__(self, source: Source, folder: Path, workload: Workload) -> None:
        super().__init__(source, folder, workload)
        if workload.processor is None:
            raise BadInput("it has no processor for sound; return a Workload with a processor from a FILE.py")
        self._processor = workload.processor
        self._fixed_length = self._example_length if source.fit.is_fixed else None
        self.cut: list[str] = []  # the recordings that `scan` found to be longer than the model itself takes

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

    @staticmethod
    def can_fix_length(workload: Workload) -> bool:
        """Return whether the first input is the wave itself. A processor sets the length of a spectrogram by itself."""
        return inputs.example_of(workload)[0].ndim == 2

    @staticmethod
    def padding_of(workload: Workload) -> Padding:
        value = float(getattr(workload.processor, "padding_value", 0))
        return Padding({input_axes(workload).main: value}, getattr(workload.processor, "padding_side", None) == "left")

    def scan(self, remarks: list[str]) -> dict[str, str]:
        most = _most_samples(self._workload, self._fixed_length)
        self.cut = [name for name in self.source.files if most and len(self._read(name)) > most]
        if self.cut:
            remarks.append(
                f"The model itself takes {most:,} samples, so {len(self.cut):,} of the recordings are cut to that."
            )
        return super().scan(remarks)

    def produce(self, name: str) -> dict[str, Any]:
        return sounds.processed(self._processor, self._read(name), self._fixed_length)

    @classmethod
    def saved_reading(cls, workload: Workload, least: Sequence[int], most: Sequence[int], fit: Fit) -> SavedReading:
        fixed_length = most[-1] if fit.is_fixed else None
        lines = ["wave = sounds.read(argument, preprocess.sampling_rate)"]
        if own_maximum := _most_samples(workload, fixed_length):
            lines.append(f"lengths.report_cut(len(wave), {own_maximum}, 'samples')")
        lines.append(f"inputs = as_inputs(sounds.processed(preprocess, wave, fixed_length={fixed_length}))")
        definitions = cls._saved_inputs(workload, least, most, fit, "samples" if len(most) == 2 else "frames")
        return SavedReading("\n".join(lines), cls._line_for_each_argument(), definitions)
