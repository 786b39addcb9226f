"""The string that carries a call out of Python.

The dispatcher and graphs can hold no Python objects, so a call travels as JSON. Saved
programs contain that JSON: docs/saving.md describes it, and it must stay readable.
"""

import dataclasses
import enum
import itertools
import json
import sys
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._compat import dispatcher, modes
from torchferry._errors import type_name
from torchferry._op.calls import definition as definitions
from torchferry._op.calls.call import Call, DeferredStep, NumpyRule
from torchferry._op.calls.definition import Definition
from torchferry._rules.pickling import is_importable

FORMAT = 2
SHARED_OPERATOR = "numpy"
# Fields that only the graphs of torch.compile hold. No saved program has them.
_COMPILED_FIELDS = ("deferred", "grad_enabled", "has_backward")
_PROCESS = uuid.uuid4().hex

# A graph holds only keys. The calls are kept alive by their op, or by `keep_for_graph`.
_in_use: weakref.WeakValueDictionary[str, Call] = weakref.WeakValueDictionary()
_loaded: weakref.WeakValueDictionary[str, Call] = weakref.WeakValueDictionary()
# The first op to be exported under a name and version needs nothing more to identify it.
_first_exported: weakref.WeakValueDictionary[object, Definition] = weakref.WeakValueDictionary()
_first_classes: weakref.WeakValueDictionary[object, type] = weakref.WeakValueDictionary()
_serials = itertools.count()


class CapturedObjects(Sequence[object]):
    """The static objects of a call that Dynamo traced. Each is fetched when it is used."""

    def __init__(self, captures: Sequence[Callable[[], object]]) -> None:
        self._captures = captures
        # They may die before the call does, so their ids cannot tell calls apart.
        self.serial = next(_serials)

    def __len__(self) -> int:
        return len(self._captures)

    def __getitem__(self, index: Any) -> Any:
        return self._captures[index]()


def dispatch(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Give a call to the dispatcher, which hands its key to the kernels."""
    found = call if call.key else intern(call, dispatcher.may_be_recording_graph())
    operator = getattr(torch.ops.torchferry, _operator_name(found)).default
    outputs: list[torch.Tensor] = operator(list(tensors), found.key) or []
    call.results.update(found.results)
    return outputs


def _operator_name(call: Call) -> str:
    # An operator is never freed, so an op uses its own only where the name can be seen.
    # torch.jit.load looks for none that is not defined yet, so a trace gets the shared one.
    is_seen = call.version or modes.has_dispatch_modes() or dispatcher.is_profiling()
    if call.definition.has_outputs and (modes.has_jit_tracer() or not is_seen):
        return SHARED_OPERATOR
    return call.definition.operator_name


def intern(call: Call, in_graph: bool) -> Call:
    """The one Call, equal to `call`, that `lookup` will find by its key."""
    definition = call.definition
    version = call.version or (definition.current_version() if in_graph else "")
    exporting = bool(version) and torch.compiler.is_exporting()
    # torch's caches may give another process the graph that was compiled from an exported one.
    is_portable = exporting or (call.exported and dispatcher.is_compiling_graph())
    serial = call.objects.serial if isinstance(call.objects, CapturedObjects) else None
    fields = {
        "format": FORMAT,
        "name": definition.name,
        "version": version,
        "args": call.args,
        "kwargs": call.kwargs,
        "objects": [_encode_object(x, serial) for x in call.objects],
        "batch": call.batch,
        "rule": call.rule,
        "wrt": call.wrt,
        "along": call.along,
        **{name: getattr(call, name) for name in _COMPILED_FIELDS if getattr(call, name)},
    }
    with definitions.lock:
        identity = definition.name, version
        if not (is_portable and _first_exported.setdefault(identity, definition) is definition):
            fields["revision"] = definition.token
        key = json.dumps(fields, separators=(",", ":"))
        found = _in_use.get(key)
        if found is None:
            found = dataclasses.replace(call, key=key, version=version, exported=False)
            _in_use[key] = found
        found.exported |= is_portable
    if call.version:
        call.family.add(found)
    elif in_graph and (serial is not None or not exporting):
        definition.traced_calls[key] = found
    if in_graph:
        keep_for_graph(found)
    return found


def keep_for_graph(call: Call) -> None:
    """Keep `call`, its op and its objects for as long as the graph that is being traced.

    torch.compile needs none of that, since it runs a graph only for the op that made it.
    """
    if not dispatcher.is_compiling_graph():
        dispatcher.kept_by_graph()[call] = list(call.objects)


def lookup(key: str) -> Call:
    call = _in_use.get(key) or _loaded.get(key)
    if call is None:
        call = _loaded[key] = _decode(key)
        call.definition.traced_calls[key] = call
    return call


def forget_loaded() -> None:
    """Have loaded programs find their ops again, since there is a new one to choose from."""
    _loaded.clear()


def _decode(key: str) -> Call:
    fields = json.loads(key)
    if fields["format"] > FORMAT:
        raise RuntimeError("This program was saved by a newer torchferry. Upgrade torchferry.")
    rule = fields.get("rule")
    return Call(
        definitions.find(fields["name"], fields["version"]),
        _as_tuples(fields["args"]),
        _as_tuples(fields["kwargs"]),
        [_decode_object(fields["name"], *encoded) for encoded in fields["objects"]],
        fields["batch"],
        rule and NumpyRule(*_as_tuples(rule)),
        _as_tuples(fields["wrt"]),
        _as_tuples(fields.get("along", [])),
        tuple(DeferredStep(*step) for step in _as_tuples(fields.get("deferred", []))),
        fields.get("grad_enabled", False),
        fields.get("has_backward", False),
        key,
        fields["version"],
        exported=True,
    )


def _as_tuples(x: Any) -> Any:
    return tuple(map(_as_tuples, x)) if isinstance(x, list) else x


def _encode_object(x: object, serial: int | None) -> list[object]:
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
    return ["local", type_name(x), _PROCESS, id(x) if serial is None else f"capture {serial}"]


def _local_identity(cls: type) -> list[int]:
    first = _first_classes.setdefault((cls.__module__, cls.__qualname__), cls)
    return [] if first is cls else [id(cls)]


def _decode_object(name: str, tag: str, *parts: Any) -> object:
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
        found: object = sys.modules.get(parts[0])
        for attribute in parts[1].split("."):
            found = getattr(found, attribute, None)
        if not isinstance(found, (type, enum.Enum)):
            raise RuntimeError(f"This program passes {parts[1]} to {name}. Import {parts[0]}.")
        return found
    raise RuntimeError(
        f"This program passes an object of type {parts[0]} to {name}, and it stayed in the process "
        "that made the program. Only tensors, numbers, strings, dtypes, enums and containers of "
        "those can be saved."
    )
