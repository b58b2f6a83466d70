"""Turn sound files into a model's inputs. A saved model gets a copy of this file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def read(path: Path | str, rate: int) -> NDArray[np.float32]:
    """Return the file's samples, mixed down to mono and resampled to `rate` samples per second."""
    import soundfile
    from scipy.signal import resample_poly

    samples, file_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return np.asarray(resample_poly(samples.mean(1), rate, file_rate), np.float32)


def processed(processor: Any, sounds: Sequence[NDArray[np.float32]], lengths: tuple[int, int] | None) -> dict[str, Any]:
    """Run the processor on the sounds, and return the model's inputs by name.

    For a model that takes the raw waveform, `lengths` is the minimum and maximum number of samples, and the sounds are
    padded or cut to fit. For other models it is None, since their processors do the padding.
    """
    options = {}
    if lengths:
        length = min(max(lengths[0], *map(len, sounds)), lengths[1])
        options = {"padding": "max_length", "truncation": True, "max_length": length}
    return dict(processor(list(sounds), sampling_rate=processor.sampling_rate, return_tensors="np", **options))
