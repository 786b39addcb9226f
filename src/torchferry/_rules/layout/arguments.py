"""Checks of the arguments that Pad and Flat have in common."""

from collections.abc import Hashable, Mapping

from torchferry._errors import a_type


def check_integer(owner: str, argument: str, value: object) -> None:
    """Refuse a `value` that is no integer."""
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{owner}: {argument} must be an int, not {a_type(value)}.")


def check_field_names(owner: str, names: Mapping[str, Hashable | None]) -> None:
    """Refuse arguments that do not each name a field of their own."""
    taken: dict[Hashable, str] = {}
    for argument, name in names.items():
        if isinstance(name, (bool, list, dict, set)):
            raise TypeError(
                f'{owner}: {argument}= takes the name of a field, as in {argument}="{argument}".'
            )
        if name is not None and name in taken:
            raise ValueError(f"{owner}: {taken[name]}= and {argument}= both name {name!r}.")
        taken[name] = argument
