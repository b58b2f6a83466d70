"""`Mix`, which says how a reduced precision is applied to a model: the method of int8, and what stays in fp32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

MIXED_PRECISIONS = ("int8", "fp16", "bf16")  # the precisions at which modules can be kept in fp32

STATIC, LAYERS, DYNAMIC, WEIGHTS = INT8_METHODS = ("static", "layers", "dynamic", "weights")
MINMAX, MEAN = CALIBRATIONS = ("minmax", "mean")


@dataclass(frozen=True)
class Mix:
    """The values of `--int8-method`, `--calibration` and `--keep-float`. None leaves the choice to the quantiser."""

    int8_method: str | None = None
    calibration: str | None = None
    keep_float: tuple[str, ...] = ()  # the dotted paths of modules

    def at(self, precision: str) -> "Mix":
        """Return the part of this mix that applies at this precision."""
        if precision == "int8":
            return self
        return Mix(keep_float=self.keep_float) if precision in MIXED_PRECISIONS else Mix()

    def inside(self, wrappers: Sequence[str]) -> "Mix":
        """Return the mix for a module that reaches the user's model through these attributes."""
        return replace(self, keep_float=tuple(".".join([*wrappers, name]) for name in self.keep_float))

    def keeps(self, path: str | None) -> bool:
        """Return whether the module or weight at this path is a kept module, or is inside one."""
        return any(f"{path}.".startswith(f"{name}.") for name in self.keep_float)

    def require_effect(self, keeps_any: bool, keeps_all: bool) -> None:
        """Raise `ValueError` if the kept modules hold none of an exported graph's operators, or all of its layers."""
        if self.keep_float and not keeps_any:
            raise ValueError("no operator of the exported graph comes from a module that --keep-float names")
        if self.keep_float and keeps_all:
            raise ValueError("--keep-float names every layer, so int8 would change nothing")

    def flags(self) -> dict[str, str]:
        """Return the flags that give this mix, each with its value."""
        values = {
            "--int8-method": self.int8_method,
            "--calibration": self.calibration,
            "--keep-float": ",".join(self.keep_float),
        }
        return {flag: value for flag, value in values.items() if value}
