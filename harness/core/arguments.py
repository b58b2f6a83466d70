"""The arguments of a command, as fields from which other commands can be made without parsing a command line."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Arguments:
    """The MODEL arguments, and each flag with its value. A flag that takes no value has None."""

    models: list[str]
    flags: list[tuple[str, str | None]] = field(default_factory=list)

    def values(self, flag: str) -> list[str]:
        """Return the value that this flag has each time it is given."""
        return [value or "" for name, value in self.flags if name == flag]

    def without(self, *flags: str) -> "Arguments":
        return Arguments(self.models, [(name, value) for name, value in self.flags if name not in flags])

    def setting(self, flag: str, *values: str) -> "Arguments":
        """Return the arguments with this flag given once for each of these values, in place of its earlier values."""
        return Arguments(self.models, [*self.without(flag).flags, *((flag, value) for value in values)])

    def changed(self, change: Callable[[str], str]) -> "Arguments":
        """Return the arguments with this change made to every model and every value."""
        return Arguments(
            list(map(change, self.models)), [(name, value and change(value)) for name, value in self.flags]
        )

    def words(self, verb: str) -> list[str]:
        """Return the command line that gives these arguments to this verb."""
        return ["torchderby", verb, *self.models, *(word for pair in self.flags for word in pair if word)]
