"""The options of a call, checked once. They mean the same in every function that has them."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._errors import Attribute, Refusal, a_type
from torchferry._rules import categories, dtypes, fill
from torchferry._rules.categories import Vocabulary
from torchferry._rules.dtypes import DType
from torchferry._rules.fill import Number
from torchferry._rules.layout import padding, stacking
from torchferry._rules.layout.flattening import Flat
from torchferry._rules.layout.padding import Pad

CPU = torch.device("cpu")

# For each field name, the Options attributes that it sets, or a mapping for the fields within it.
_ByName = dict[Hashable, Any]


class _Changes(NamedTuple):
    attributes: dict[str, object]


class Options(NamedTuple):
    """What the caller asked of a structure or, after `field`, of one place in it."""

    function: str
    # The keywords of the function, so that an error gives only advice that can be followed.
    keywords: tuple[str, ...] = ()
    # A torch dtype wherever there is one. Only to_numpy can ask for any other.
    dtype: DType | None = None
    casts: dict[DType, DType] | None = None
    copy: bool | None = None
    device: torch.device | None = None
    fill_value: Any = None
    pad: Number | None = None
    arrangement: Pad | None = None
    flat: Flat | None = None
    stacks: stacking.Stacks | None = None
    keep: bool = False
    codes: bool = False
    vocabulary: Vocabulary | None = None
    nan_is_missing: bool = False
    # The rows are joined end to end.
    jagged: bool = False
    # What a Python float stands for, if not the default dtype.
    real: torch.dtype | None = None
    # Stands in for torch.empty, to give the output pinned, shared or recycled memory.
    empty: Callable[..., torch.Tensor] | None = None
    # The arguments that were mappings by field name, those of them that name this very field,
    # and the names that have matched so far.
    by_name: dict[str, _ByName] | None = None
    named: tuple[str, ...] = ()
    matched: dict[tuple[str, Hashable], bool] | None = None

    # Not a property, which the Dynamo of torch 2.9 cannot read from a NamedTuple.
    def takes_ragged(self) -> bool:
        """Whether rows may differ in length. A missing row is then not a row of missing values."""
        return self.pad is not None or self.jagged or self.flat is not None

    def has_layout(self) -> bool:
        """Whether some field may have a Pad or a Flat, or be stacked."""
        is_named = self.by_name is not None and ("pad" in self.by_name or "flat" in self.by_name)
        return is_named or bool(self.stacks or self.arrangement or self.flat)

    def field(self, key: object, only: str | None = None) -> "Options":
        """The options under `key`. A name matches at any depth, and covers all that is under it.

        With `only`, no other argument is looked at.
        """
        if self.by_name is None or self.matched is None:
            return self._replace(named=()) if self.named else self
        name = key.name if isinstance(key, Attribute) else key
        changes: dict[str, Any] = {}
        named = []
        for argument, values in self.by_name.items():
            if name not in values or (only is not None and argument != only):
                continue
            self.matched[argument, name] = True
            if isinstance(values[name], _Changes):
                changes.update(values[name].attributes)
                named.append(argument)
            else:
                by_name = changes.get("by_name", self.by_name)
                changes["by_name"] = {**by_name, argument: {**values, **values[name]}}
        return self._replace(named=tuple(named), **changes) if changes or self.named else self

    def fields(self, keys: Sequence[Any]) -> "list[Options]":
        """The options of each field of one container. `records.rebuild` finishes their work.

        The fields of a stack lie under its name. A mask that the samples have is padded like its
        field, and is not made anew.
        """
        if not self.stacks and not self._names_a_mask(keys):
            return [self.field(key) for key in keys]
        found = self._stacked_fields(keys)
        for key, pad in _with_own_mask(found):
            found[key] = found[key]._replace(arrangement=dataclasses.replace(pad, mask=None))
            if key != pad.mask:
                alike = padding.for_own_mask(pad)
                found[pad.mask] = found[pad.mask]._replace(pad=0, arrangement=alike, flat=None)
        return list(found.values())

    def own_masks(self, keys: Sequence[Any]) -> list[tuple[Any, Pad]]:
        """The fields among `keys` whose Pad names another of them as its mask."""
        return _with_own_mask(self._stacked_fields(keys)) if self._names_a_mask(keys) else []

    def _names_a_mask(self, keys: Sequence[Any]) -> bool:
        """Whether any Pad that could apply to one of `keys` has another as its mask."""
        pads: list[Any] = [self.arrangement]
        if self.by_name is not None and "pad" in self.by_name:
            named = self.by_name["pad"].values()
            pads += [own.attributes["arrangement"] for own in named if isinstance(own, _Changes)]
        return any(pad is not None and pad.mask is not None and pad.mask in keys for pad in pads)

    def _stacked_fields(self, keys: Sequence[Any]) -> "dict[Any, Options]":
        found = {key: self.field(key) for key in keys}
        if not self.stacks or self.matched is None:
            return found
        stacks = stacking.among(self.stacks, keys)
        for members in self.stacks.values():
            for member in members:
                if member in found:
                    self.matched["stack field", member] = True
        uses: dict[Hashable, int] = {}
        for members in stacks.values():
            uses |= {member: uses.get(member, 0) + 1 for member in members}
        for name, members in stacks.items():
            self.matched["stack", name] = True
            whole = self.field(name)
            for member in members:
                # A field that is in several stacks is converted once, so by its own options.
                own = (whole if uses[member] == 1 else self).field(member)
                # It must become numbers even where all its values are missing.
                found[member] = own._replace(named=(*own.named, "fill_value"))
        return found

    def note_codes(self) -> None:
        """Record that a categorical column gave its codes."""
        if self.matched is not None:
            self.matched["codes", None] = True

    def check_codes(self) -> None:
        """Refuse ``categories="codes"`` if no column gave any since the last check."""
        if self.codes and self.matched is not None and not self.matched.pop(("codes", None), False):
            raise Refusal(
                ValueError,
                'has no categorical column, so categories="codes" has no codes to give. A single '
                "value does not know the categories of its column. List them, as in "
                'categories={"site": ["x", "y"]}; torchferry.data.find_categories finds them.',
            )

    def check_names(self) -> None:
        """After a walk, refuse a name that matched nothing."""
        for name, members in (self.stacks or {}).items():
            if self.matched is not None and ("stack", name) not in self.matched:
                absent = [key for key in members if ("stack field", key) not in self.matched]
                found = f"no field {absent[0]!r}" if absent else f"no dict with all of {members}"
                raise Refusal(
                    ValueError, f"has {found}, which stack= names. Correct it, or leave it out."
                )
        if self.by_name is None or self.matched is None:
            return
        for argument, values in self.by_name.items():
            for name in _names_in(values):
                if (argument, name) not in self.matched:
                    raise Refusal(
                        ValueError,
                        f"has no field {name!r}, which {argument}= names. "
                        "Correct the name, or leave it out.",
                    )

    def tensor_dtype(self, source: torch.dtype) -> torch.dtype:
        """The dtype that a tensor of dtype `source` becomes."""
        target = self.dtype or (self.casts.get(source, source) if self.casts else source)
        assert isinstance(target, torch.dtype)
        return target

    def array_dtype(self, source: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype that an array of numbers of dtype `source` becomes."""
        target = self.dtype
        if target is None and self.casts:
            target = self.casts.get(_canonical(dtypes.native(source)))
        if not isinstance(target, torch.dtype):
            return source if target is None else target
        if target not in dtypes.TO_NUMPY:
            raise Refusal(TypeError, f"cannot become {target}, which NumPy lacks. Cast it after.")
        return dtypes.TO_NUMPY[target]

    def result_dtype(self, source: np.dtype[Any]) -> np.dtype[Any]:
        """As `array_dtype`, for an array that the caller gets and will compute on."""
        wide = dtypes.computable(source)
        if wide is source or self.dtype is not None or _canonical(source) in (self.casts or ()):
            return self.array_dtype(source)
        if self.copy is False:
            raise Refusal(
                ValueError,
                f"cannot be shared, as copy=False asks: it is {source}, which becomes {wide} "
                f'because NumPy adds it inexactly. Pass dtype={{"{source}": "{source}"}} to share '
                "its bits, or copy=None to allow a copy.",
            )
        return wide

    def real_dtype(self) -> torch.dtype:
        """What a Python float stands for."""
        return torch.get_default_dtype() if self.real is None else self.real

    def allow_copy(self, reason: str) -> None:
        """Refuse under ``copy=False``. `reason` says why a copy is needed: "is read-only"."""
        if self.copy is False:
            raise Refusal(
                ValueError,
                f"cannot be shared, as copy=False asks: it {reason}. "
                "Pass copy=None to allow a copy.",
            )

    def allow_cast(self, source: DType, target: DType) -> None:
        """Refuse a change of dtype under ``copy=False``."""
        if self.copy is False and source != target:
            self.allow_copy(f"is {source}, and the dtype asked for is {target}")

    def copied(self) -> "Options":
        """The options that are left once a copy has been made."""
        return self if self.copy is None else self._replace(copy=None)

    def ragged_advice(self) -> str:
        """What this function offers for rows of several lengths."""
        if "pad" not in self.keywords:
            return "Pad the rows first, for example with torchferry.tensor and its pad=."
        jagged = ", or layout=torch.jagged" if "layout" in self.keywords else ""
        jagged = ", or flat=" if "flat" in self.keywords else jagged
        advice = f"Ragged rows of numbers need pad=, for example pad=0{jagged}."
        if self.by_name and "pad" in self.by_name and self.pad is None:
            advice = f"pad= names {list(_names_in(self.by_name['pad']))}. Add this field to it."
        return advice + self.keep_advice()

    def keep_advice(self) -> str:
        """A sentence about ``keep=``, if this function has it."""
        return " To leave a field as a list, name it in keep=." if "keep" in self.keywords else ""


def _with_own_mask(fields: dict[Any, Options]) -> list[tuple[Any, Pad]]:
    pads = [(key, own.arrangement) for key, own in fields.items()]
    return [
        (k, pad)
        for k, pad in pads
        if pad is not None and pad.mask is not None and pad.mask in fields
    ]


def _names_in(values: _ByName) -> Iterator[Hashable]:
    for name, value in values.items():
        yield name
        if not isinstance(value, _Changes):
            yield from _names_in(value)


def parse(function: str, arguments: Mapping[str, Any], real: torch.dtype | None = None) -> Options:
    """The Options for the keyword `arguments` of the public `function`."""
    attributes: dict[str, Any] = {}
    by_name: dict[str, _ByName] = {}
    for argument, value in arguments.items():
        if value is None or argument not in _PARSERS:
            continue
        if argument == "keep":
            names = [value] if isinstance(value, (str, int)) else value
            value = {name: True for name in names}  # noqa: C420
        if argument not in _BY_NAME or not isinstance(value, (dict, Mapping)):
            attributes.update(_PARSERS[argument](function, value))
        elif len(value):
            by_name[argument] = _by_name(function, argument, value)
    if arguments.get("flat") is not None and arguments.get("pad") is not None:
        _check_one_layout(function, by_name, arguments)
    if by_name or attributes.get("stacks") or attributes.get("codes"):
        attributes.update(by_name=by_name or None, matched={})
    return Options(function, tuple(arguments), real=real, **attributes)


def _check_one_layout(
    function: str, by_name: dict[str, _ByName], arguments: Mapping[str, Any]
) -> None:
    """Refuse a field that is to be both padded and flat. One that is named wins over the other."""
    if not any(isinstance(arguments[argument], (dict, Mapping)) for argument in ("pad", "flat")):
        raise ValueError(f"{function}: pad= and flat= are both for all fields. Name the fields.")
    pads, flats = by_name.get("pad", {}), by_name.get("flat", {})
    both = [name for name in pads if name in flats]
    for name in both:
        if isinstance(pads[name], _Changes) and isinstance(flats[name], _Changes):
            raise ValueError(f"{function}: pad= and flat= both name {name!r}. Keep one of them.")
        if isinstance(pads[name], dict) and isinstance(flats[name], dict):
            _check_one_layout(function, {"pad": pads[name], "flat": flats[name]}, arguments)


def _by_name(function: str, argument: str, values: Mapping[Hashable, object]) -> _ByName:
    parsed: _ByName = {}
    for name, value in values.items():
        if isinstance(value, (dict, Mapping)):
            parsed[name] = _by_name(function, argument, value)
        elif value is None and argument != "pad":
            parsed[name] = {}
        else:
            where = f"{function}, field {name!r}"
            parsed[name] = _Changes(_PARSERS[argument](where, value))
    return parsed


def _dtype(function: str, spec: object) -> dict[str, object]:
    if not isinstance(spec, (dict, Mapping)):
        return {"dtype": _target(function, "dtype", spec)}
    return {"casts": {_source(function, k): _target(function, "dtype", v) for k, v in spec.items()}}


def _dtypes(function: str, spec: object) -> dict[str, object]:
    return {"dtype": _target(function, "dtypes", spec)}


def _target(function: str, argument: str, spec: object) -> DType:
    if isinstance(spec, torch.dtype) and spec in dtypes.PLAIN:
        return spec
    dtype = dtypes.numpy_dtype(spec)
    if dtype is not None and function == "to_numpy" and dtypes.number_kind(dtype):
        return _canonical(dtype)
    if dtype is not None and dtypes.native(dtype) in dtypes.TO_TORCH:
        return _canonical(dtypes.native(dtype))
    raise TypeError(
        f"{function}: {argument}={spec!r} is not a dtype that it can convert to. "
        'Pass a NumPy or torch dtype of numbers, or a name such as "float32".'
    )


def _source(function: str, spec: object) -> DType:
    if isinstance(spec, torch.dtype) and spec in dtypes.PLAIN:
        return spec
    # NumPy reads "b" as int8, but as a key it is far more likely the name of a column.
    dtype = None if isinstance(spec, str) and len(spec) == 1 else dtypes.numpy_dtype(spec)
    if dtype is None or not (dtypes.number_kind(dtype) or dtype.kind == "O"):
        raise TypeError(
            f"{function}: the dtype mapping has the key {spec!r}, which is not a dtype of numbers. "
            'It maps source dtypes to target dtypes, as in {"float64": "float32"}.'
        )
    return _canonical(dtypes.native(dtype))


def _canonical(dtype: np.dtype[Any]) -> DType:
    return dtypes.TO_TORCH.get(dtype, dtype)


def as_integer(function: str, name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    """An argument of `function` that is a count, a seed or the like."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{function}: {name} must be an integer, not {value!r}.")
    if not least <= operator.index(value) <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{function}: {name} must be {bound}, not {value}.")
    return operator.index(value)


def _flag(function: str, argument: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{function}: {argument} must be True, False or None, not {value!r}.")
    return bool(value)


def _pad(function: str, value: object) -> dict[str, object]:
    pad = value if isinstance(value, Pad) else None
    number = fill.as_number(function, "pad", value if pad is None else pad.value)
    return {"pad": number, "arrangement": pad, "flat": None}


def _flat(function: str, value: object) -> dict[str, object]:
    if not isinstance(value, Flat):
        raise TypeError(
            f'{function}: flat must be a Flat, as in flat={{"ids": Flat(offsets="offsets")}}, '
            f"not {a_type(value)}."
        )
    return {"flat": value, "pad": None, "arrangement": None}


def _categories(function: str, value: object) -> dict[str, object]:
    if isinstance(value, str) and value in ("values", "codes"):
        return {"codes": value == "codes", "vocabulary": None}
    return {"codes": False, "vocabulary": categories.parse(function, value)}


def _device(function: str, spec: Any) -> dict[str, object]:
    try:
        device = torch.device(spec)
    except (TypeError, RuntimeError) as error:
        kind = ValueError if isinstance(spec, (str, int)) else TypeError
        raise kind(f"{function}: device={spec!r} is not a device: {error}") from None
    if device.type == "cpu":
        return {"device": CPU}
    try:
        return {"device": torch.empty(0, device=device).device}  # which knows the index of "cuda"
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise RuntimeError(f"{function}: device={spec!r} is not available: {cause}") from error


_BY_NAME = ("categories", "dtypes", "fill_value", "flat", "keep", "pad")
_PARSERS: dict[str, Callable[[str, Any], dict[str, object]]] = {
    "categories": _categories,
    "copy": lambda function, value: {"copy": _flag(function, "copy", value)},
    "device": _device,
    "dtype": _dtype,
    "dtypes": _dtypes,
    "fill_value": lambda function, v: {"fill_value": fill.as_number(function, "fill_value", v)},
    "flat": _flat,
    "keep": lambda function, value: {"keep": True},
    "nan_is_missing": lambda function, v: {"nan_is_missing": _flag(function, "nan_is_missing", v)},
    "pad": _pad,
    "stack": lambda function, value: {"stacks": stacking.parse(function, value)},
}
