"""Check that a model's custom operators do what they declare, since every compiler relies on the declarations."""

from typing import Any

import torch

from harness.core.errors import one_line
from harness.core.notes import Note
from harness.core.protocol import OperatorFault
from harness.core.tensors import trees
from harness.core.tensors.dispatch import Arguments, Mode

# The operators in these namespaces come with PyTorch's own libraries, which test them.
_BUILT_IN = ("aten", "prim", "quantized", "_quantized", "mkl", "onednn", "profiler", "torchao", "torchvision")
_FALSE_SCHEMA = "custom-operator-schema"
# For each of opcheck's tests, the id of the catalogue's cause that describes a failure.
_CAUSES = {"test_schema": _FALSE_SCHEMA, "test_faketensor": "custom-operator-fake-kernel"}


class CustomCalls(Mode):
    """Keeps a copy of the arguments of each custom operator's first call."""

    def __init__(self) -> None:
        super().__init__()
        self._arguments: dict[Any, tuple[Any, Arguments]] = {}

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        if not func.namespace.startswith(_BUILT_IN) and func not in self._arguments:
            self._arguments[func] = trees.map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
        return func(*args, **kwargs)

    def faults(self) -> list[OperatorFault]:
        """Run `torch.library.opcheck` on the calls that were kept, and return its failures."""
        faults = []
        for operator, arguments in self._arguments.items():
            results: Any = torch.library.opcheck(operator, *arguments, test_utils=tuple(_CAUSES), raise_exception=False)
            failed = (test for test, result in results.items() if isinstance(result, Exception))
            name = str(operator.overloadpacket)
            faults += [OperatorFault(name, _CAUSES[test], one_line(results[test])) for test in failed]
        return faults


def warnings(faults: list[OperatorFault]) -> list[Note]:
    """Warn of each false schema. It can make a build wrong without an error, and leave another right by chance."""
    return [
        Note(
            f"its operator {fault.operator} fails torch.library.opcheck, so a build may be wrong: {fault.message}",
            "one of its operators fails torch.library.opcheck, so a build may be wrong.",
        )
        for fault in faults
        if fault.cause == _FALSE_SCHEMA
    ]
