"""Inputs other than the example, which stay valid for a model that we know nothing about."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_RECORD = 8  # a last axis no longer than this may hold fields, such as a box's corners


@dataclass(frozen=True)
class Recipe:
    """`stretch` takes floats out of the example's range, given them with their mean and spread."""

    name: str
    stretch: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    redraw: bool = False  # other values, and not just the same ones in other places
    move: bool = True


_FIRST = (
    Recipe("rearranged"),
    Recipe("shifted down", lambda values, mean, spread: 2 * (values - mean) - mean.abs() / 2 - spread),
    Recipe("enlarged", lambda values, *_: 8 * values),
    Recipe("redrawn", redraw=True),
    Recipe("shifted up", lambda values, mean, spread: 1.5 * (values - mean) + 1.5 * mean.abs() + 2 * spread),
    Recipe("shrunk", lambda values, *_: values / 16),
    Recipe("negated", lambda values, *_: -values),
)
# For a model that rejects those. Rescaling alone keeps what else an input must be: symmetric, say.
_GENTLE = (
    Recipe("rescaled", lambda values, *_: 0.7 * values, move=False),
    Recipe("rearranged"),
    Recipe("rescaled", lambda values, *_: 1.3 * values, move=False),
    Recipe("redrawn", redraw=True),
)


def _has_fields(tensor: Tensor) -> bool:
    return tensor.ndim in (2, 3) and 1 < tensor.shape[-1] <= _RECORD


def _is_sorted(tensor: Tensor) -> bool:
    """As offsets, positions and bin edges are."""
    return tensor.ndim > 0 and tensor.shape[-1] > 2 and bool((tensor[..., 1:] >= tensor[..., :-1]).all())


def _rearranged(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """The same values in other places. Neighbours stay neighbours, so a picture is still a picture."""
    keep_last = _has_fields(tensor) or _is_sorted(tensor)
    for axis, count in enumerate(tensor.shape[:-1] if keep_last else tensor.shape):
        tensor = tensor.flip(axis)
        if count > 2:
            tensor = tensor.roll(int(torch.randint(count, (), generator=generator)), axis)
    return tensor


def _integers(tensor: Tensor, dtype: torch.dtype, recipe: Recipe, generator: torch.Generator) -> Tensor:
    """They may be indices, so they stay within the example's range, or near zero if it has none."""
    low, high = int(tensor.min()), int(tensor.max())
    if low == high and recipe.stretch is None:
        widest = {torch.bool: 1, torch.uint8: 255}.get(dtype, 9 if recipe.redraw else 1)
        low, high = (0, widest) if low in (0, 1) else sorted((low // 2, low))
    elif not recipe.redraw:
        return _rearranged(tensor, generator)
    shares = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
    drawn = (low + (shares * (high - low + 1)).floor()).long().clamp(low, high)
    if _is_sorted(tensor) and tensor.min() < tensor.max():
        drawn = drawn.sort().values
        drawn[..., 0], drawn[..., -1] = low, high
    elif high == 1 and tensor.ndim and tensor.shape[-1] > 1:
        drawn[..., 0] = 1  # a mask that hides a whole row is rarely valid
    return drawn


def _keep_structure(values: Tensor, like: Tensor) -> Tensor:
    """Fields that hold whole numbers may be indices, and stay. The others keep their order, so a box is still a box."""
    fixed = (like == like.round()).flatten(0, -2).all(0) if _has_fields(like) else torch.tensor(False)
    free = ~fixed.expand(like.shape[-1]) | fixed.all()
    kept = like.clone()
    kept[..., free] = values[..., free].sort().values.gather(-1, like[..., free].argsort().argsort())
    return kept


def _floats(tensor: Tensor, recipe: Recipe, generator: torch.Generator) -> Tensor:
    finite = tensor[tensor.isfinite()].double()
    moved = (_rearranged(tensor, generator) if recipe.move else tensor).double()
    if not finite.numel():
        return moved.to(tensor.dtype)
    low, high = finite.min(), finite.max()
    noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
    if low == high:  # a blank example
        values = low * (0.5 + noise) if low else noise
    elif finite.numel() > _RECORD and ((finite == low) | (finite == high)).all() and low * high == 0:
        return moved.to(tensor.dtype)  # a mask
    elif recipe.redraw:
        values = finite[(noise * len(finite)).long()]
    elif recipe.move:
        values = (moved + (noise - 0.5) * 0.2 * finite.std()).clamp(low, high)
    else:
        values = moved
    if recipe.stretch is not None:
        known = values[moved.isfinite()]
        values = recipe.stretch(values, known.mean(), known.std() if len(known) > 1 else known.abs().mean())
    if low < high:
        if _has_fields(tensor) or _is_sorted(tensor):
            values = _keep_structure(values, moved)
        if (finite == finite.round()).all():
            values = values.round()
    return torch.where(moved.isfinite(), values, moved).to(tensor.dtype)


def _varied(tensor: Tensor, recipe: Recipe, generator: torch.Generator) -> Tensor:
    if not tensor.numel():
        return tensor
    if tensor.is_complex():
        return torch.complex(*(_floats(part, recipe, generator) for part in (tensor.real, tensor.imag)))
    if tensor.is_floating_point():
        return _floats(tensor, recipe, generator)
    return _integers(tensor.long(), tensor.dtype, recipe, generator).to(tensor.dtype) if recipe.move else tensor


def variations(example: Sequence[Tensor]) -> Iterator[tuple[Recipe, list[Tensor]]]:
    """Endless, and the same every time."""
    generator = torch.Generator().manual_seed(0)
    for recipe in itertools.chain(_FIRST, _GENTLE, itertools.cycle(_FIRST)):
        yield recipe, [_varied(tensor, recipe, generator) for tensor in example]


def within_range(example: Sequence[Tensor]) -> Iterator[tuple[Recipe, list[Tensor]]]:
    """Those that keep to the example's range."""
    generator = torch.Generator().manual_seed(0)
    for recipe in itertools.cycle(one for one in _FIRST if one.stretch is None):
        yield recipe, [_varied(tensor, recipe, generator) for tensor in example]
