"""Checks on the arguments that users pass."""

from numbers import Integral

from chunkflow.base.errors import UsageError


def whole_number(name: str, value: object, minimum: int) -> int:
    """Return `value` as an int, or refuse it under the argument's name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)
