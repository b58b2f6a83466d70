"""Tell which of the values in `Scope.fixed` may be published."""

import re
from collections.abc import Mapping

WITHHELD = "…"
_PUBLIC = re.compile(r"True|False|None|-?(inf|nan|[0-9.]+(e[-+][0-9]+)?)")


def public(fixed: Mapping[str, str]) -> dict[str, str]:
    """Return the fixed arguments with only their numbers, booleans and None. Any other value may be the user's text."""
    return {path: value if _PUBLIC.fullmatch(value) else WITHHELD for path, value in fixed.items()}
