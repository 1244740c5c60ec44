"""Names in public signatures whose libraries are imported only on first use."""

import pkgutil
from typing import Any, ForwardRef


def deferred(name: str) -> Any:
    """Stand for a "module:Class" in annotations. Only `typing.get_type_hints` imports it."""
    return ForwardRef(f"resolve_name({name!r})", module=pkgutil.__name__)
