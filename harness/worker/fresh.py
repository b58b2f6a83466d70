"""Inputs other than the example, which stay valid for a model that we know nothing about."""

import itertools
from collections.abc import Iterator, Sequence

import torch


def _rearranged(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The same values in other places. Neighbours stay neighbours, so a picture is still a picture."""
    for axis, count in enumerate(tensor.shape):
        if count > 2:
            tensor = tensor.flip(axis).roll(int(torch.randint(count, (), generator=generator)), axis)
        elif count == 2:
            tensor = tensor.flip(axis)
    return tensor


def _varied(tensor: torch.Tensor, generator: torch.Generator, stretch: bool) -> torch.Tensor:
    moved = _rearranged(tensor, generator)
    finite = tensor[tensor.isfinite()].double() if tensor.is_floating_point() else tensor.new_empty(0)
    if not finite.numel():
        return moved  # integers may be indices, so they keep their values
    low, high, mean = finite.min(), finite.max(), finite.mean()
    noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
    if low == high:
        values = moved + noise * (mean.abs() if mean else 1.0)
    elif ((finite == 0) | (finite == 1)).all():
        return moved  # a mask
    else:
        spread = finite.std()
        values = moved + (noise - 0.5) * 0.2 * spread
        if stretch:
            values = mean + 1.5 * (values - mean) - 0.5 * spread * (1 if mean > 0 else -1)
        if low >= 0 or not stretch:  # without negative values, it may hold probabilities, pixels or lengths
            values = values.clamp(low, high)
    return torch.where(moved.isfinite(), values.to(tensor.dtype), moved)


def variations(example: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Endless, and the same every time. Every second one is also shifted and rescaled."""
    generator = torch.Generator().manual_seed(0)
    for stretch in itertools.cycle((False, True)):
        yield [_varied(tensor, generator, stretch) for tensor in example]
