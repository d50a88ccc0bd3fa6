"""Checks the options that users pass."""

from collections.abc import Mapping

from onceward.errors import ConfigurationError


def refuse_unknown(given: Mapping[str, object], known: type, what: str) -> None:
    """Raise for an option that the TypedDict `known` does not declare."""
    if unknown := sorted(given.keys() - known.__annotations__.keys()):
        raise ConfigurationError(
            f"there is no option {unknown[0]!r}: {what} {', '.join(known.__annotations__)}"
        )


def whole_number(option: str, value: object, least: int, most: int | None = None) -> int:
    if (
        not isinstance(value, int)
        or isinstance(value, bool)
        or not least <= value <= (most or value)
    ):
        span = f"from {least}{f' to {most}' if most else ''}"
        raise ConfigurationError(f"{option} must be a whole number {span}, not {value!r}")
    return value
