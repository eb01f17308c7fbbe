"""One wording for every argument that must be one of a few names."""

from collections.abc import Collection, Mapping


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Raises a `ValueError` that lists `choices`, unless `value` is among them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.")


def name_of(value: object, table: Mapping[str, object]) -> str | None:
    """The first name under which `table` lists `value`."""
    return next((name for name, entry in table.items() if entry == value), None)
