"""Collate: our conversion inside Ray's own iterator."""

import sys
from collections.abc import Collection, Hashable
from typing import Any

import pyarrow as pa
from ray.data import collate_fn

from torchferry._api import Categories, DeviceOption, DTypeOption, FillOption, PadOption
from torchferry._errors import a_type
from torchferry.ray._batch import Converter


class Collate(collate_fn.ArrowBatchCollateFn):
    """The conversion of `iter_torch_batches`, as a `collate_fn` for Ray's own method.

    Parameters
    ----------
    dtypes, pad, fill_value, copy, keep, dtype, categories, nan_is_missing
        As in `iter_torch_batches`.
    device : torch.device or str, optional
        Where the tensors go. An accelerator here wins over Ray's own `device`, which Ray applies
        only to a batch of nothing but tensors.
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
        }
        self._converter = Converter("Collate", arguments, device, pin_memory)

    def __call__(self, batch: pa.Table) -> dict[str, Any]:  # type: ignore[override]
        if not isinstance(batch, pa.Table):
            raise TypeError(f"Collate: batch must be a pyarrow.Table, not {a_type(batch)}.")
        columns = self._converter.convert_table(batch)
        return columns if self._converter.options.device is None else _OnDevice(columns)


class _OnDevice(dict[str, Any]):
    """A batch that Ray leaves on its device.

    Ray sends a mapping whose values are all tensors to its own `device`, by default the CPU, and
    does not wait for the copy. It has no switch for that, so its check is shown another value.
    """

    def values(self) -> Any:
        is_rays_check = sys._getframe(1).f_globals is vars(collate_fn)
        return [None] if is_rays_check else super().values()
