"""What the error of each value of an output is relative to."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_TINY = float(np.finfo(np.float32).tiny)
_SMALLEST_SLICE = 16  # fewer values say little about their own size
_SENTINEL = 100.0  # a mask's value is at least this large, and this many times the size of ordinary values


def magnitudes(values: Array) -> Array:
    """NaN and infinity count as zero."""
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def ordinary_size(values: Array) -> float:
    """The median size, without the values of a mask even if they are the majority."""
    size = magnitudes(values).ravel()
    median = float(np.median(size)) if size.size else 0.0
    if median >= _SENTINEL:
        lower = size < median / _SENTINEL
        if size[lower].any() and 10 * size[lower].max() < size[~lower].min():
            return float(np.median(size[lower]))
    return median


def _by_slices(size: Array, counted: Array) -> Array:
    """The root mean square of the counted values in the smallest slice through each value."""
    peak = float(size.max(initial=_TINY, where=counted))
    squares = np.square(np.where(counted, size, 0.0) / peak)
    overall = math.sqrt(squares.sum() / max(counted.sum(), 1))
    typical: Array = np.asarray(overall)
    for axis in (axis for axis, length in enumerate(size.shape) if length > 1):
        others = tuple(other for other in range(size.ndim) if other != axis)
        count = counted.sum(others, keepdims=True)
        # Exact zeros come from a clamp. What passes it was rounded at the size of what went in.
        telling = (count >= _SMALLEST_SLICE) & ~(counted & (size == 0)).any(others, keepdims=True)
        own = np.sqrt(squares.sum(others, keepdims=True) / np.maximum(count, 1))
        typical = np.minimum(typical, np.where(telling, own, overall))
    # Runtimes approximate sigmoid, tanh and erf to an absolute error, which is large beside values in the tails.
    sizes: Array = np.maximum(typical * peak, max(0.1 * min(peak, 1.0), 1e-3 * overall * peak))
    return sizes


def _from_neighbours(sizes: Array) -> Array:
    """For each place, the smaller of the nearest positive sizes before and after it in memory."""
    flat = sizes.ravel()
    known = np.flatnonzero(flat)
    if not known.size:
        return sizes
    after = np.cumsum(flat > 0)
    nearest: Array = np.minimum(flat[known[(after - 1).clip(min=0)]], flat[known[after.clip(max=len(known) - 1)]])
    return nearest.reshape(sizes.shape)


def _by_peers(size: Array, computed_at: Array, counted: Array) -> Array:
    """The root mean square of the counted values that were not computed at a far larger size than each value.

    Each size rests on three draws, so by chance the least of n is the cube root of n below the usual one.
    """
    band = np.frexp(computed_at.ravel())[1]
    band -= band.min()
    reach = math.ceil(math.log2(max(size.size ** (1 / 3), 4)))
    peak, bands = max(float(size.max()), _TINY), int(band.max()) + reach + 1
    squares = np.bincount(band, np.square(size / peak).ravel() * counted.ravel(), bands).cumsum()
    counts = np.bincount(band, counted.ravel(), bands).cumsum()
    sizes: Array = peak * np.sqrt(squares / np.maximum(counts, 1))[band + reach].reshape(size.shape)
    return sizes


def scale_of(values: Array, sensitivity: Array | None = None) -> Array:
    """Each value's own size, plus a typical one, so that a value which happens to cancel is not judged by itself.

    `sensitivity` is how far each value moves for a relative change in what it is computed from. It tells a value that
    cancelled from one that is small, and is zero for a constant, such as a mask's -1e9. Constants and far larger
    values never count towards the typical size.
    """
    size = magnitudes(values)
    if not size.any():
        return size + _TINY
    if sensitivity is None:
        sensitivity = np.full(size.shape, ordinary_size(size[size > 0]))
    computed = np.isfinite(values) & (sensitivity > 0)
    computed_at = size + np.where(computed, np.minimum(sensitivity, size.max()), 0.0)
    zero = computed_at == 0
    if zero.any():
        computed_at = np.where(zero, _from_neighbours(computed_at), computed_at)
    own = np.maximum(_by_peers(size, computed_at, computed), np.where(zero, computed_at, sensitivity))
    typical = np.minimum(_by_slices(size, computed | (values == 0) if computed.any() else size > 0), own)
    scale: Array = size + np.maximum(typical, _TINY)
    return scale
