"""Check an option against those that a backend knows."""

from collections.abc import Mapping
from typing import Any

_KINDS = {bool: "true or false", int: "a whole number, 0 or more", float: "a number above 0", str: "text"}


def fault(option: str, value: Any, known: Mapping[str, type]) -> str | None:
    if option not in known:
        return f"its options are {', '.join(known)}" if known else "it takes no options"
    kind, positive = known[option], isinstance(value, int | float) and value > 0
    if kind is float:
        fits = type(value) in (int, float) and positive
    else:
        fits = type(value) is kind and (kind is not int or positive or not value)
    return None if fits else f"{option} must be {_KINDS[kind]}"
