"""Collate: our conversion inside Ray's own iterator."""

from collections.abc import Collection, Hashable, Iterator
from typing import Any

import pyarrow as pa
import torch
from ray.data import collate_fn

from torchferry._api import (
    Categories,
    DeviceOption,
    DTypeOption,
    FillOption,
    FlatOption,
    PadOption,
    StackOption,
)
from torchferry._errors import a_type
from torchferry.data import _prefetch
from torchferry.ray._batch import Converter, train_device


class Collate(collate_fn.ArrowBatchCollateFn):
    """The conversion of `iter_torch_batches`, as a `collate_fn` for Ray's own method.

    Parameters
    ----------
    dtypes, pad, fill_value, copy, keep, dtype, categories, nan_is_missing, flat, stack
        As in `iter_torch_batches`.
    device : torch.device or str, optional
        Where the tensors go. In a Ray Train worker, "cuda" is that worker's device. Ray would
        move a mapping of tensors again, to its own `device`, so with an accelerator here a batch
        has the methods of a dict and is none. ``dict(batch)`` is one.
    pin_memory : bool
        Whether to put the tensors in pinned memory.

    Examples
    --------
    >>> import pyarrow as pa
    >>> from torchferry.ray import Collate
    >>> collate = Collate(pad=0)  # for dataset.iter_torch_batches(collate_fn=collate)
    >>> collate(pa.table({"tokens": [[7, 8, 9], [4]]}))["tokens"]
    tensor([[7, 8, 9],
            [4, 0, 0]])
    """

    def __init__(
        self,
        *,
        dtypes: DTypeOption = None,
        device: DeviceOption = None,
        pin_memory: bool = False,
        pad: PadOption = None,
        fill_value: FillOption = None,
        copy: bool | None = None,
        keep: Collection[Hashable] = (),
        dtype: DTypeOption = None,
        categories: Categories = "values",
        nan_is_missing: bool = False,
        flat: FlatOption = None,
        stack: StackOption = None,
    ) -> None:
        arguments = {
            "dtype": dtype,
            "dtypes": dtypes,
            "pad": pad,
            "fill_value": fill_value,
            "copy": copy,
            "keep": keep,
            "categories": categories,
            "nan_is_missing": nan_is_missing,
            "flat": flat,
            "stack": stack,
        }
        self._converter = Converter("Collate", arguments, device, pin_memory)

    def __call__(self, batch: pa.Table) -> dict[str, Any]:  # type: ignore[override]
        if not isinstance(batch, pa.Table):
            raise TypeError(f"Collate: batch must be a pyarrow.Table, not {a_type(batch)}.")
        converter = self._converter
        # Ray calls this on a thread, whose current device is not that of the worker.
        if converter.given_device == torch.device("cuda"):
            own = train_device()
            converter.device = own if own is not None and own.type == "cuda" else converter.device
        columns = converter.convert_table(batch)
        return columns if converter.device is None else DeviceBatch(columns)  # type: ignore[return-value]


class DeviceBatch:
    """A batch on an accelerator, which works as a dict and is no Mapping.

    Ray sends a Mapping of tensors to its own `device`, by default the CPU, and does not wait for
    the copy. It leaves any other object alone.
    """

    def __init__(self, columns: dict[str, Any]) -> None:
        self._sent, self._is_received = columns, False

    @property
    def _columns(self) -> dict[str, Any]:
        if not self._is_received:  # by the loop, which may be on a stream of its own
            _prefetch.receive(self._sent)
            self._is_received = True
        return self._sent

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._columns, name)

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._columns[name] = value

    def __delitem__(self, name: str) -> None:
        del self._columns[name]

    def __or__(self, other: Any) -> dict[str, Any]:
        return self._columns | dict(other)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sent)

    def __len__(self) -> int:
        return len(self._sent)

    def __repr__(self) -> str:
        return repr(self._sent)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._columns,)
