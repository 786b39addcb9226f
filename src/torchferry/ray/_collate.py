"""Collate: our conversion inside Ray's own iterator."""

from typing import Any

import pyarrow as pa
from ray.data.collate_fn import ArrowBatchCollateFn

from torchferry.ray._batch import Converter
from torchferry.ray._options import make_options


class Collate(ArrowBatchCollateFn):
    """The conversion of `iter_torch_batches`, as a `collate_fn` for Ray's own method.

    Parameters
    ----------
    dtypes, pad, fill_value, copy
        As in `iter_torch_batches`.
    device : torch.device or str, optional
        Where the tensors go. Ray applies its own `device` and `pin_memory` only to a batch
        of nothing but tensors, so pass them here if there are string or struct columns.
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
        dtypes: Any = None,
        device: Any = None,
        pin_memory: bool = False,
        pad: Any = None,
        fill_value: Any = None,
        copy: bool | None = None,
    ) -> None:
        options = make_options("Collate", dtypes, pad, fill_value, copy, device, pin_memory)
        self._converter = Converter("Collate", options)

    def __call__(self, batch: pa.Table) -> dict[str, Any]:  # type: ignore[override]
        if not isinstance(batch, pa.Table):
            raise TypeError(f"Collate: batch must be a pyarrow.Table, not {type(batch).__name__}.")
        return self._converter.convert_table(batch)
