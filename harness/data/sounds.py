"""Turn sound files into a model's inputs. A saved model gets a copy of this file."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Samples lie between -1 and 1. A mix in floats may peak above that, but not by this factor, which is 30 dB.
_MOST_AMPLITUDE = 32


def read(path: Path | str, rate: int) -> NDArray[np.float32]:
    """Return the file's samples, mixed down to mono and resampled to `rate` samples per second.

    Raise `ValueError` if the file has no samples, or samples that are not sound.
    """
    import soundfile
    from scipy.signal import resample_poly

    samples, file_rate = soundfile.read(path, dtype="float32", always_2d=True)
    if not samples.size:
        raise ValueError(f"{Path(path).name} has no samples by its header, as when a recorder did not close the file")
    if not (peak := np.abs(samples).max()) <= _MOST_AMPLITUDE:
        raise ValueError(f"{Path(path).name} has a sample of {peak:g}, and floats must be scaled to between -1 and 1")
    return np.asarray(resample_poly(samples.mean(1), rate, file_rate), np.float32)


def seconds(path: Path) -> float:
    """Return the duration of a sound file, or 0 if it cannot be opened, which `read` then reports."""
    with suppress(RuntimeError, ModuleNotFoundError):
        import soundfile

        return float(soundfile.info(path).duration)
    return 0.0


def processed(processor: Any, sound: NDArray[np.float32], fixed_length: int | None = None) -> dict[str, Any]:
    """Run the processor on the sound, and return the model's inputs by name, as a batch of one.

    If the model takes only waves of one length, `fixed_length` is that length, and the processor pads or cuts to it.
    """
    options = {"padding": "max_length", "truncation": True, "max_length": fixed_length} if fixed_length else {}
    return dict(processor([sound], sampling_rate=processor.sampling_rate, return_tensors="np", **options))
