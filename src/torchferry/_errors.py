"""Errors that say where in a nested input they were found."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

_Result = TypeVar("_Result")


class Attribute(NamedTuple):
    """A step of a path that is written ``.name``. Any other step is written ``[step]``."""

    name: str


class Refusal(Exception):
    """Bad input, on its way up to the public function.

    Code that inspects a leaf does not know where the leaf lies. It raises a
    Refusal, each container on the way up adds its key, and the public function
    raises the built-in error that `error` gives.

    `problem` is the rest of a sentence whose subject is the place:
    ``"has 3 missing values. Pass fill_value=."``
    """

    def __init__(self, kind: type[Exception], problem: str) -> None:
        super().__init__(kind, problem)
        self.kind = kind
        self.problem = problem
        self.path: list[object] = []

    def inside(self, *keys: object) -> Self:
        """Record that the place lies under `keys`, outermost first."""
        self.path = [*keys, *self.path]
        return self

    def error(self, function: str, argument: str) -> Exception:
        """The built-in error for the caller of `function`."""
        return self.kind(f"{function}: {argument}{format_path(self.path)} {self.problem}")


def format_path(path: Iterable[object]) -> str:
    """Write a path as the Python that follows it, such as ``["obs"][3].x``."""
    steps = [_format_step(step) for step in path]
    return "".join(steps if len(steps) <= 24 else [*steps[:12], "...", *steps[-4:]])


def _format_step(step: object) -> str:
    if isinstance(step, Attribute):
        return f".{step.name}"
    return f'["{step}"]' if isinstance(step, str) else f"[{step!r}]"


def type_name(value: object) -> str:
    """The name of the type of `value`, with its package unless it is built in."""
    cls = type(value)
    package = cls.__module__.partition(".")[0]
    return cls.__name__ if package in ("builtins", "__main__") else f"{package}.{cls.__name__}"


def a_type(value: object) -> str:
    """The type of `value` with its article, such as "an int"."""
    if value is None:
        return "None"
    name = type_name(value)
    return f"{'an' if name[0].lower() in 'aeiox' else 'a'} {name}"


def each(
    convert: Callable[..., _Result], keys: Iterable[object], *items: Iterable[Any]
) -> list[_Result]:
    """``list(map(convert, *items))``, in which a Refusal gains the key of its item."""
    results = []
    for key, *arguments in zip(keys, *items):  # noqa: B905 (the keys may be endless)
        try:
            results.append(convert(*arguments))
        except Refusal as refusal:
            refusal.inside(key)
            raise
    return results


def missing_extra(extra: str) -> ImportError:
    """The error of an integration whose library is not installed."""
    return ImportError(
        f"torchferry.{extra} needs the '{extra}' extra, which is not installed. "
        f"Install torchferry[{extra}]."
    )
