"""Sound files to a model's inputs. A saved model gets a copy of this file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def read(path: Path | str, rate: int) -> NDArray[np.float32]:
    """In one channel, at this many samples a second."""
    import soundfile
    from scipy.signal import resample_poly

    samples, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return np.asarray(resample_poly(samples.mean(1), rate, own_rate), np.float32)


def processed(processor: Any, sounds: Sequence[NDArray[np.float32]], lengths: tuple[int, int] | None) -> dict[str, Any]:
    """`lengths` are the least and most samples, for a model that takes the wave. Other processors pad by themselves."""
    options = {}
    if lengths:
        length = min(max(lengths[0], *map(len, sounds)), lengths[1])
        options = {"padding": "max_length", "truncation": True, "max_length": length}
    return dict(processor(list(sounds), sampling_rate=processor.sampling_rate, return_tensors="np", **options))
