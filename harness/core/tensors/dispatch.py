"""Watch or change the operators that a model runs."""

import sys
from types import MethodType
from typing import Any

import torch

from harness.core import private_api

Arguments = dict[str, Any]

EMBEDDINGS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only"}


def name_of(func: Any) -> str:
    """Return an operator's name. The in-place form has the same name, so `add_` gives "add"."""
    return str(getattr(func, "overloadpacket", func).__name__).removesuffix("_")


def arguments_of(func: Any, args: Any, kwargs: Arguments) -> Arguments:
    """Return the arguments of an operator call by name, with defaults filled in."""
    defaults = {parameter.name: parameter.default_value for parameter in private_api.schema_of(func).arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


class Mode(private_api.dispatch_mode()):  # type: ignore[misc]
    """The base class of our dispatch modes. While a mode is active, every PyTorch operator goes through its `call`.

    A higher-order operator, such as `torch.cond`, goes through `call_nested` instead.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        if "torch._dynamo" in sys.modules:  # the model may be compiled, and Dynamo must not trace the mode
            self.__dict__["__torch_dispatch__"] = MethodType(torch.compiler.disable(Mode.__torch_dispatch__), self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # If this were true, PyTorch would import Dynamo, which takes seconds. `__init__` hides the mode from Dynamo
        # only when Dynamo is already imported.
        return False

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        raise NotImplementedError

    def call_nested(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = self.call if private_api.schema_of(func) is not None else self.call_nested
        return call(func, args, kwargs or {})
