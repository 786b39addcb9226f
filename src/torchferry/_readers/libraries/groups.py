"""Reader of groups of named arrays: xarray Datasets and DataTrees, zarr groups and TensorDicts."""

from typing import Any

from torchferry import _containers
from torchferry._errors import Refusal
from torchferry._readers.source import Table, table
from torchferry._rules.options import Options
from torchferry._tensordicts import entries_of, is_tensordict


def owns(cls: type) -> bool:
    """Whether `cls` is such a group."""
    return _containers.is_group(cls) or is_tensordict(cls)


def read(x: Any, options: Options) -> Table:
    """The arrays of `x`. The coordinates of a Dataset are left out, as a frame's index is."""
    if is_tensordict(type(x)):
        if entries_of(x) is None:
            raise Refusal(
                ValueError,
                "is a lazy stack whose members differ in keys or shapes, so it is no table. "
                "Select the keys that they share, or use collate on its members.",
            )
        node = _containers.open_node(x)
        assert node is not None
        return table(list(zip(node.keys, node.children, strict=True)))
    # A zarr group lists its members in the order in which the store finds them.
    names = list(x.data_vars) if hasattr(type(x), "data_vars") else sorted(x)
    names += x.children if hasattr(type(x), "children") else []
    return table([(name, x[name]) for name in names])
