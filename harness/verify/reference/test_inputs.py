"""Generate test inputs from the example, in ways that are likely to stay valid for an unknown model.

A *field* is one position on a short last axis, such as one corner of a box or one column of a table.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Pattern = Literal["same side", "other side", "scattered"]  # where the padding lies, compared with the example's

# A tensor of up to this many values, each either zero or one other number, may be a box's corners rather than a mask.
_MAX_AMBIGUOUS_VALUES = 8
MAX_ADDITIVE_FILL = -1e3  # A mask that is added to scores hides a position with this value or a lower value.


def _mask_levels(tensor: Tensor) -> tuple[float, float] | None:
    """Return the two values of a float mask, of which one is zero. Return None if the tensor is not such a mask."""
    if tensor.numel() < 2:
        return None
    low, high = float(tensor.min()), float(tensor.max())
    if low == high or 0 not in (low, high) or not ((tensor == low) | (tensor == high)).all():
        return None
    return (low, high) if tensor.numel() > _MAX_AMBIGUOUS_VALUES or high == 1 or low <= MAX_ADDITIVE_FILL else None


def _new_mask(mask: Tensor, values: tuple[float, float], pattern: Pattern, generator: torch.Generator) -> Tensor:
    """Return a mask of the same shape with another pattern of the two `values`.

    Every row gets both values, since either may be the value that hides, and a wholly hidden row is rarely valid.
    """
    first = mask.flatten()[0]
    second = torch.tensor(values[0] if first == values[1] else values[1], dtype=mask.dtype)
    if mask.numel() == 1:
        return (second if pattern != "other side" else first).expand(mask.shape).clone()
    axis = max(axis for axis, length in enumerate(mask.shape) if length > 1)
    rows = mask.movedim(axis, -1)
    length = rows.shape[-1]
    leading = torch.arange(length) < torch.randint(1, length, (*rows.shape[:-1], 1), generator=generator)
    if pattern == "other side":
        leading = leading.flip(-1)
    elif pattern == "scattered":
        leading = leading.gather(-1, torch.rand(rows.shape, generator=generator).argsort())
    return torch.where(leading, first, second).movedim(-1, axis).contiguous()


_MAX_FIELDS = 8  # A last axis of at most this length may hold fields.
_MAX_DRAWS = 8  # how often a tensor is drawn, if it or one of its fields keeps coming out unchanged

# The largest index that the model accepts in each field of an input tensor. The key None stands for the whole tensor,
# and a field without a limit has no entry.
IndexLimits = Mapping[int | None, int]


@dataclass(frozen=True)
class Variation:
    """One way to change the example. Its `name` appears in a row's reason.

    `stretch` moves floats out of the example's range. It takes the values, their mean and their standard deviation.
    `span` does the same for integers that are not indices: it maps their lowest and highest value to a new range.
    `pattern` says where a mask's padding goes.
    """

    name: str
    stretch: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    span: Callable[[int, int], tuple[int, int]] | None = None
    pattern: Pattern = "same side"
    redraw: bool = False  # whether values are drawn at random, rather than only moved to other positions
    move: bool = True  # whether values change their positions; if not, integer tensors stay as they are
    gentle: bool = False  # whether whole numbers stay within the example's range


ALL = (
    Variation("rearranged"),
    Variation(
        "shifted down",
        lambda values, mean, spread: 2 * (values - mean) - mean.abs() / 2 - spread,
        lambda low, high: (min(low, 1), high),
        "other side",
    ),
    Variation("enlarged", lambda values, *_: 8 * values, lambda low, high: (low, 8 * abs(high) + 8), "scattered"),
    Variation("redrawn", pattern="scattered", redraw=True),
    Variation("shifted up", lambda values, mean, spread: 1.5 * (values - mean) + 1.5 * mean.abs() + 2 * spread),
    Variation("shrunk", lambda values, *_: values / 16, pattern="other side"),
    Variation("negated", lambda values, *_: -values, pattern="scattered"),
)
WITHIN_RANGE = tuple(variation for variation in ALL if variation.stretch is None)
# These are for a model that rejects the variations above. Rescaling keeps an input's structure, such as its symmetry.
GENTLE = (
    Variation("rescaled", lambda values, *_: 0.7 * values, move=False, gentle=True),
    Variation("rearranged", gentle=True),
    Variation("rescaled", lambda values, *_: 1.3 * values, move=False, gentle=True),
    Variation("redrawn", redraw=True, gentle=True),
)


def has_fields(tensor: Tensor) -> bool:
    """Return whether the tensor's last axis is so short that each position on it may have its own meaning."""
    return tensor.ndim in (2, 3) and 1 < tensor.shape[-1] <= _MAX_FIELDS


def is_sorted(tensor: Tensor) -> bool:
    """Return whether the tensor rises along its last axis, as offsets, positions and bin edges do."""
    rises = tensor.ndim > 0 and tensor.shape[-1] > 2 and bool((tensor[..., 1:] >= tensor[..., :-1]).all())
    return rises and bool(tensor.min() < tensor.max())


def whole_fields(tensor: Tensor) -> list[int]:
    """Return the fields of a float tensor that hold only whole numbers. The list is empty if all of its fields do."""
    if not (tensor.is_floating_point() and has_fields(tensor) and tensor.numel()):
        return []
    whole = (tensor.isfinite() & (tensor == tensor.round())).flatten(0, -2).all(0)
    return [] if whole.all() else whole.nonzero().flatten().tolist()


def unchanged(example: Tensor, variants: Sequence[Tensor], limits: IndexLimits) -> list[int | None]:
    """Return the fields of whole numbers that have the example's values in every tensor of `variants`.

    The result is `[None]` if the tensor has no such fields and is unchanged as a whole. An index whose only valid value
    is zero cannot change, and is left out.
    """
    if not example.numel():
        return []
    same = torch.ones(example.shape, dtype=torch.bool)
    for variant in variants:
        same &= (variant == example) | ((variant != variant) & (example != example))
    if same.all() and not whole_fields(example):
        return [] if limits and not any(limits.values()) else [None]
    return [field for field in whole_fields(example) if same[..., field].all() and limits.get(field) != 0]


def _rearranged(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Return the tensor flipped and rolled. Neighbouring values stay together, so an image remains an image."""
    keep_last = has_fields(tensor) or is_sorted(tensor)
    for axis, count in enumerate(tensor.shape[:-1] if keep_last else tensor.shape):
        tensor = tensor.flip(axis)
        if count > 2:
            tensor = tensor.roll(int(torch.randint(count, (), generator=generator)), axis)
    return tensor


def _span(tensor: Tensor, dtype: torch.dtype, variation: Variation, limit: int | None) -> tuple[int, int]:
    """Return the lowest and the highest integer to draw. `limit` is the largest index that the model accepts."""
    low, high = int(tensor.min()), int(tensor.max())
    if variation.gentle or (limit is None and is_sorted(tensor)):
        return (low, high) if low < high else (min(low // 2, low), max(low // 2, low))
    if limit is not None:
        return min(low, 0), limit
    if dtype in (torch.uint8, torch.int8):
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if low == high:
        low, high = (0, 9) if low in (0, 1) else sorted((low // 2, low))
    low, high = variation.span(low, high) if variation.span else (low, high)
    return low, high if dtype.is_floating_point else min(high, torch.iinfo(dtype).max)


def _random_integers(tensor: Tensor, low: int, high: int, generator: torch.Generator) -> Tensor:
    """Return random integers from `low` to `high` in this tensor's shape. With over two values, both ends occur."""
    shares = torch.rand(tensor.numel(), generator=generator, dtype=torch.float64)
    drawn = (low + (shares * (high - low + 1)).floor()).long().clamp(low, high)
    if len(drawn) > 2:
        drawn[shares.argmin()], drawn[shares.argmax()] = low, high
    return drawn.view(tensor.shape)


def _integers(
    tensor: Tensor, dtype: torch.dtype, variation: Variation, limits: IndexLimits, generator: torch.Generator
) -> Tensor:
    """Return a variation of a tensor of integers or booleans. `dtype` is the type that the model takes it in."""
    low, high = int(tensor.min()), int(tensor.max())
    # A constant tensor of bytes is more likely an image than a mask, and a tensor of zeros may be either.
    blank = low == high and dtype != torch.bool and (dtype == torch.uint8 or not high) and not limits
    binary = 0 <= low <= high <= 1 and all(limit == 1 for limit in limits.values())
    if variation.gentle and not variation.redraw:
        return _rearranged(tensor, generator)
    if binary and not (blank and variation.pattern != "same side"):
        return _new_mask(tensor, (0, 1), variation.pattern, generator)
    if limits.keys() - {None} and not is_sorted(tensor):
        fields = enumerate(tensor.unbind(-1))
        drawn = [
            _random_integers(column, *_span(tensor, dtype, variation, limits.get(field)), generator)
            for field, column in fields
        ]
        return torch.stack(drawn, -1)
    limit = min(limits.values(), default=None)
    low, high = _span(tensor, dtype, variation, limit)
    values = _random_integers(tensor, low, high, generator)
    if is_sorted(tensor):
        values = values.sort().values
        values[..., 0], values[..., -1] = low, high
    return values


def _keep_structure(
    values: Tensor, like: Tensor, variation: Variation, limits: IndexLimits, generator: torch.Generator
) -> Tensor:
    """Return `values` with the structure that the rows of `like` have.

    Fields of whole numbers may be indices, so they are varied as integers. The other fields of a row keep their order
    of size, so that a box stays a valid box.
    """
    whole = whole_fields(like)
    fractional = [field for field in range(like.shape[-1]) if field not in whole]
    result = like.clone()
    result[..., fractional] = (
        values[..., fractional].sort().values.gather(-1, like[..., fractional].argsort().argsort())
    )
    for field in whole if variation.move else ():
        field_limits: IndexLimits = {None: limits[field]} if field in limits else {}
        result[..., field] = _integers(like[..., field].long(), like.dtype, variation, field_limits, generator)
    return result


def _floats(tensor: Tensor, variation: Variation, limits: IndexLimits, generator: torch.Generator) -> Tensor:
    """Return a variation of a tensor of floats. NaN and infinity are kept, and whole numbers stay whole."""
    if levels := _mask_levels(tensor):
        if variation.gentle and not variation.redraw:
            return _rearranged(tensor, generator)
        return _new_mask(tensor, levels, variation.pattern, generator)
    if tensor.numel() > 1 and variation.stretch is None and (tensor == 1).all():  # This may be a mask without padding.
        return _new_mask(tensor, (0, 1), variation.pattern, generator)
    finite = tensor[tensor.isfinite()].double()
    moved = (_rearranged(tensor, generator) if variation.move else tensor).double()
    if not finite.numel():
        return moved
    low, high = finite.min(), finite.max()
    noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
    if low == high:  # The example is blank.
        values = low * (0.5 + noise) if low else noise
    elif variation.redraw:
        values = finite[(noise * len(finite)).long()]
    elif variation.move:
        values = (moved + (noise - 0.5) * 0.2 * finite.std()).clamp(low, high)
    else:
        values = moved
    if variation.stretch is not None:
        finite_values = values[moved.isfinite()]
        values = variation.stretch(
            values, finite_values.mean(), finite_values.std() if len(finite_values) > 1 else finite_values.abs().mean()
        )
    if low < high:
        if has_fields(tensor) or is_sorted(tensor):
            values = _keep_structure(values, moved, variation, limits, generator)
        if (finite == finite.round()).all():
            values = values.round()
    return torch.where(moved.isfinite(), values, moved)


def _vary_once(tensor: Tensor, variation: Variation, limits: IndexLimits, generator: torch.Generator) -> Tensor:
    if tensor.is_complex():
        return torch.complex(*(_vary_once(part, variation, {}, generator) for part in (tensor.real, tensor.imag)))
    if tensor.is_floating_point():
        return _floats(tensor, variation, limits, generator).to(tensor.dtype)
    return (
        _integers(tensor.long(), tensor.dtype, variation, limits, generator).to(tensor.dtype)
        if variation.move
        else tensor
    )


def varied(tensor: Tensor, variation: Variation, limits: IndexLimits, generator: torch.Generator) -> Tensor:
    """Return a variation of the tensor. It is drawn again, a few times at most, while any field comes out unchanged."""
    values = tensor
    for _ in range(_MAX_DRAWS):
        if not tensor.numel() or not unchanged(
            tensor, [values := _vary_once(tensor, variation, limits, generator)], limits
        ):
            break
    return values


def varied_by_rows(
    tensor: Tensor, variations: Sequence[Variation], limits: IndexLimits, generator: torch.Generator
) -> Tensor:
    """Return the tensor with its rows shared out among these variations."""
    if len(variations) == 1:
        return varied(tensor, variations[0], limits, generator)
    parts = zip(tensor.tensor_split(len(variations)), variations, strict=True)
    return torch.cat([varied(part, variation, limits, generator) for part, variation in parts])


def variations(
    example: Sequence[Tensor], limits: Sequence[IndexLimits], preferred: Sequence[Variation] = ALL
) -> Iterator[tuple[Variation, list[Tensor]]]:
    """Yield generated inputs without end, each with its variation. The sequence is the same on every run."""
    generator = torch.Generator().manual_seed(0)
    for variation in itertools.chain(preferred, GENTLE, itertools.cycle(preferred)):
        yield (
            variation,
            [
                varied(tensor, variation, tensor_limits, generator)
                for tensor, tensor_limits in zip(example, limits, strict=True)
            ],
        )
