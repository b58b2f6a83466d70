"""Find what each of a model's outputs is computed from: the values of its inputs, and which of its weights."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from harness.core import private_api
from harness.core.tensors import trees
from harness.core.tensors.dispatch import Arguments, Mode, name_of
from harness.core.workload import Workload
from harness.models import snapshot

# These operators use only the shape, the type and the device of their first argument.
_IGNORE_VALUES = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "fill", "zero"}
_IGNORE_VALUES |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}


@dataclass(frozen=True)
class Origin:
    """What a tensor is computed from. A tensor that uses only the shapes of the inputs is not `from_inputs`."""

    from_inputs: bool = False
    weights: frozenset[str] = frozenset()
    # Whether the inputs reach it only as integers or booleans, as they reach a mask, an index or a count.
    is_discrete: bool = True

    @staticmethod
    def of_result(operands: Iterable["Origin"], is_float: bool) -> "Origin":
        """Return the origin of an operator's result. Integers that meet a weight, as in an embedding, become floats."""
        distinct = set(operands)
        from_inputs = any(origin.from_inputs for origin in distinct)
        weights = frozenset().union(*(origin.weights for origin in distinct))
        stays_discrete = all(origin.is_discrete if origin.from_inputs else not origin.weights for origin in distinct)
        return Origin(from_inputs, weights, is_discrete=stays_discrete or not is_float)


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Tracker(Mode):
    """A dispatch mode that gives the result of each operator the origins of its operands."""

    def __init__(self) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary()

    def origin_of(self, tensor: torch.Tensor) -> Origin:
        """Return the tensor's origin, which for a view includes whatever has since been written to its base."""
        base = private_api.view_base(tensor)
        known = {self.origins[part] for part in (tensor, base) if part is not None and part in self.origins}
        return known.pop() if len(known) == 1 else Origin.of_result(known, _is_float(tensor))

    def _mark(self, results: Any, operands: Any) -> None:
        origins = list(map(self.origin_of, trees.tensors(operands)))
        for tensor in trees.tensors(results):
            self.origins[tensor] = Origin.of_result(origins, _is_float(tensor))

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        name = name_of(func)
        times_zero = name == "mul" and isinstance(args[1], int | float) and args[1] == 0  # as in a placeholder loss
        self._mark(result, (args[1:] if name in _IGNORE_VALUES or times_zero else args, kwargs))
        if private_api.schema_of(func).is_mutable and (base := private_api.view_base(args[0])) is not None:
            self._mark(base, (base, result))
        return result

    def call_nested(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        self._mark(result, (args, kwargs))
        return result


@torch.no_grad()
def of_module(workload: Workload, tensors: Sequence[torch.Tensor], varied: Collection[int]) -> dict[str, Origin]:
    """Run the module on these tensors, which it may change, and return the origin of each output by its path.

    Only the tensors at the `varied` positions count as inputs. A Python number has no known origin, and is taken to
    be a size or a count.
    """
    tracker = _Tracker()
    for name, weight in snapshot.weights(workload.module).items():
        if weight.is_floating_point() and weight.ndim:
            tracker.origins[weight] = Origin(weights=frozenset([name]))
    for tensor in (tensors[position] for position in varied):
        tracker.origins[tensor] = Origin(from_inputs=True, is_discrete=not _is_float(tensor))
    inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), tensors)
    with tracker:
        output = workload.module(*inputs, **kwargs)
    results = trees.results(output).items()
    return {path: tracker.origin_of(value) if isinstance(value, torch.Tensor) else Origin() for path, value in results}
