"""What release 0.1 pickled and release 0.2 did not. `format2` has the names that both wrote."""

import collections
from typing import Any

# For each public package: an old module inside it and a name there, and what stands for that.
NAMES = {
    "torchferry": {
        "_build.collate:collate": "torchferry:collate",
        "_build.tensor:tensor": "torchferry:tensor",
        "_call:NumpyFunction": "torchferry.stored:NumpyFunction",
        "_call:numpy_function": "torchferry:numpy_function",
        "_convert.allow_numpy:allow_numpy": "torchferry:allow_numpy",
        "_convert.api:to_numpy": "torchferry:to_numpy",
        "_convert.api:to_torch": "torchferry:to_torch",
    },
    "torchferry.ray": {"_options:Options": f"{__name__}:RayOptions"},
}

RayOptions = collections.namedtuple(
    "RayOptions", "dtypes pad fill_value copy device pin_memory named"
)


def set_converter_state(converter: Any, state: dict[str, Any]) -> None:
    """The ``__setstate__`` of the converter in a ``ray.Collate``, which then had a state."""
    old = state["options"]
    arguments = {name: getattr(old, name) for name in ("dtypes", "pad", "fill_value", "copy")}
    type(converter).__init__(converter, state["_function"], arguments, old.device, old.pin_memory)
