"""Everything about one call of an op but its tensors, and the string that carries it.

The dispatcher and graphs can hold no Python objects, so a call travels as JSON. Saved
programs contain that JSON: docs/numpy-op.md describes it, and it must stay readable.
"""

import dataclasses
import enum
import functools
import inspect
import json
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._compat import ops as compat_ops
from torchferry._errors import type_name
from torchferry._op import definition as definitions
from torchferry._op import layout
from torchferry._op.definition import Definition
from torchferry._op.fingerprint import is_importable
from torchferry._op.layout import Layout

FORMAT = 1
NO_KEYWORDS = ("dict",)
# The keyword under which a method carries its instance. No call can spell it.
RECEIVER = "<self>"


@dataclasses.dataclass(eq=False)
class Call:
    definition: Definition
    args: Layout
    kwargs: Layout = NO_KEYWORDS
    objects: Sequence[Any] = ()
    # Without a signature: how many leading dimensions vmap has added to every tensor.
    batch: int = 0
    # Makes this a finite-difference derivative, by each (input, imaginary part?) in turn.
    wrt: tuple[tuple[int, bool], ...] = ()
    # Set once the call has been given to the dispatcher.
    key: str = ""
    exported: bool = False
    # The layout of the result and its objects, by the number of output tensors.
    results: dict[int, tuple[Layout, Sequence[Any]]] = dataclasses.field(default_factory=dict)

    def arguments(self, leaves: Iterable[Any]) -> Any:
        if self.definition.signature:
            return tuple(leaves)
        return layout.join(self.args, iter(leaves), self.objects)

    def result_layout(self, count: int) -> tuple[Layout, Sequence[Any]]:
        if self.definition.out:
            return self.results[count]
        return (layout.TENSOR if count == 1 else ("tuple", *[layout.TENSOR] * count)), ()

    def result(self, leaves: Sequence[Any]) -> Any:
        if not self.definition.out:
            return leaves[0] if len(leaves) == 1 else tuple(leaves)
        description, objects = self.results[len(leaves)]
        return layout.join(description, iter(leaves), objects)

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which is the op's own or one of its rules, with the static arguments."""
        if len(self.kwargs) == 1:
            return function
        keywords = layout.join(self.kwargs, iter(()), self.objects)
        if RECEIVER in keywords:
            receiver = keywords.pop(RECEIVER)
            if takes_self(function):
                return functools.partial(function, receiver, **keywords)
        return functools.partial(function, **keywords)

    def derive(self, **changes: Any) -> "Call":
        """A variant of this call, for a transform to dispatch."""
        exporting = self.exported and torch.compiler.is_exporting()
        return intern(dataclasses.replace(self, key="", **changes), exporting)

    def dispatch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self.definition.overload(list(tensors), self.key) or []


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # compiled functions often have no signature
        return {}


def takes_self(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and next(iter(parameters(function)), None) == "self"


_lock = threading.RLock()
_in_use: "weakref.WeakValueDictionary[str, Call]" = weakref.WeakValueDictionary()
# A graph holds only the key, and nothing tells us when the graph dies.
_in_graphs: set[Call] = set()
_loaded: dict[str, Call] = {}
# The first op to be exported under a name and version needs nothing more to identify it.
_first_exported: dict[tuple[str, str], Definition] = {}
_PROCESS = uuid.uuid4().hex


def intern(call: Call, exporting: bool = False, keep: bool = False) -> Call:
    """The one Call, equal to `call`, that `lookup` will find by its key."""
    definition = call.definition
    fields = {
        "format": FORMAT,
        "name": definition.name,
        "version": definition.version,
        "args": call.args,
        "kwargs": call.kwargs,
        "objects": [_encode_object(x) for x in call.objects],
        "batch": call.batch,
        "wrt": call.wrt,
    }
    with _lock:
        identity = definition.name, definition.version
        if not (exporting and _first_exported.setdefault(identity, definition) is definition):
            fields["revision"] = definition.revision
        key = json.dumps(fields, separators=(",", ":"))
        found = _in_use.get(key)
        if found is None:
            found = _in_use[key] = dataclasses.replace(call, key=key, exported=False)
        found.exported |= exporting
        if keep or exporting or compat_ops.may_be_recording_graph():
            _in_graphs.add(found)
        return found


@compat_ops.constant_under_dynamo
def key_for_dynamo(revision: str, args: Layout, kwargs: Layout, objects: Sequence[Any]) -> str:
    """Dynamo runs this as it traces, and puts the result in the graph."""
    # A string is never an object of a layout, so it is the name of a capture.
    objects = [compat_ops.DYNAMO_CAPTURES[x] if type(x) is str else x for x in objects]
    call = Call(definitions.with_revision(revision), args, kwargs, objects)
    return intern(call, torch.compiler.is_exporting(), keep=True).key


def lookup(key: str) -> Call:
    call = _in_use.get(key) or _loaded.get(key)
    if call is None:
        call = _loaded[key] = _decode(key)
    return call


def forget_loaded() -> None:
    """Have loaded programs find their ops again, since there is a new one to choose from."""
    _loaded.clear()


def _decode(key: str) -> Call:
    fields = json.loads(key)
    if fields["format"] > FORMAT:
        raise RuntimeError("This program was saved by a newer torchferry. Upgrade torchferry.")
    objects = [_decode_object(fields["name"], *encoded) for encoded in fields["objects"]]
    return Call(
        definitions.find(fields["name"], fields["version"]),
        _as_tuples(fields["args"]),
        _as_tuples(fields["kwargs"]),
        objects,
        fields["batch"],
        _as_tuples(fields["wrt"]),
        key,
        exported=True,
    )


def _as_tuples(x: Any) -> Any:
    return tuple(map(_as_tuples, x)) if isinstance(x, list) else x


def _encode_object(x: Any) -> list[Any]:
    if type(x) is complex:
        return ["complex", x.real, x.imag]
    if type(x) is bytes:
        return ["bytes", x.hex()]
    if isinstance(x, torch.dtype):
        return ["torch.dtype", str(x).removeprefix("torch.")]
    if isinstance(x, np.dtype) and x.kind in "biufc":
        return ["numpy.dtype", x.str]
    if isinstance(x, np.generic) and x.dtype.kind in "biufc":
        return ["numpy.scalar", x.dtype.str, x.tobytes().hex()]
    if isinstance(x, enum.Enum) and is_importable(type(x)) and x.name in type(x).__members__:
        return ["global", type(x).__module__, f"{type(x).__qualname__}.{x.name}"]
    if isinstance(x, type) and is_importable(x):
        # A notebook may bind the name to a new class while calls with the old one live on.
        return ["global", x.__module__, x.__qualname__, *_local_identity(x)]
    return ["local", type_name(x), _PROCESS, id(x)]


_first_classes: dict[tuple[str, str], type] = {}


def _local_identity(cls: type) -> list[int]:
    first = _first_classes.setdefault((cls.__module__, cls.__qualname__), cls)
    return [] if first is cls else [id(cls)]


def _decode_object(name: str, tag: str, *parts: Any) -> Any:
    if tag == "complex":
        return complex(*parts)
    if tag == "bytes":
        return bytes.fromhex(parts[0])
    if tag == "torch.dtype":
        return getattr(torch, parts[0])
    if tag == "numpy.dtype":
        return np.dtype(parts[0])
    if tag == "numpy.scalar":
        return np.frombuffer(bytes.fromhex(parts[1]), parts[0])[0]
    if tag == "global":
        found: Any = sys.modules.get(parts[0])
        for attribute in parts[1].split("."):
            found = getattr(found, attribute, None)
        if not isinstance(found, (type, enum.Enum)):
            raise RuntimeError(f"This program passes {parts[1]} to {name}. Import {parts[0]}.")
        return found
    raise RuntimeError(
        f"This program passes a {parts[0]} to {name}, and that object stayed in the process "
        "that made the program. Only tensors, numbers, strings, dtypes, enums and containers of "
        "those can be saved."
    )
