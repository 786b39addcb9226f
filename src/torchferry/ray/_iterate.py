"""iter_torch_batches."""

import contextlib
import functools
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataIterator, Dataset
from ray.data.dataset import MaterializedDataset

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
from torchferry._rules.options import as_integer
from torchferry.data import _prefetch
from torchferry.data._categories import Numbering
from torchferry.ray import _blocks
from torchferry.ray._batch import Converter, train_device

Batch = dict[str, Any]


def iter_torch_batches(
    data: Dataset | DataIterator,
    /,
    *,
    batch_size: int | None = 256,
    dtypes: DTypeOption = None,
    device: DeviceOption = "auto",
    drop_last: bool = False,
    prefetch_batches: int = 1,
    local_shuffle_buffer_size: int | None = None,
    local_shuffle_seed: int | None = None,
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
) -> Iterable[Batch]:
    """Batches of tensors from Ray Data that are safe to write to.

    They have the sizes and rows of Ray's own `iter_torch_batches`. A write to one changes
    neither the dataset nor another batch.

    Parameters
    ----------
    data : ray.data.Dataset or ray.data.DataIterator
        The rows, such as the result of `ray.train.get_dataset_shard`.
    batch_size : int or None
        Rows in a batch. None makes one batch of each block.
    dtypes : dtype or mapping, optional
        One dtype for all numeric columns, or a dtype for each column named.
    device : torch.device or str
        "auto" is the worker's device under Ray Train, and the CPU elsewhere.
    drop_last : bool
        Whether to leave out a last batch that is short.
    prefetch_batches : int
        How many batches to prepare ahead of the loop. With 0, none are.
    local_shuffle_buffer_size, local_shuffle_seed : int, optional
        The least number of rows that Ray's shuffle buffer holds, and its seed.
    pin_memory : bool
        Whether to put the tensors in pinned memory.
    pad, fill_value, keep, dtype, categories, nan_is_missing, flat, stack
        As in `torchferry.collate`.
    copy : bool, optional
        None shares large columns with the object store until they are written to. True
        always copies. False shares, or raises ValueError with the reason.

    Returns
    -------
    iterable of dict
        Each pass over it is an epoch. Numeric columns are tensors, struct columns are
        dicts, and other columns, such as strings, are NumPy arrays.

    Examples
    --------
    >>> import ray.data
    >>> from torchferry.ray import iter_torch_batches
    >>> rows = [{"tokens": [7, 8, 9]}, {"tokens": [4]}]
    >>> list(iter_torch_batches(ray.data.from_items(rows), pad=0))  # doctest: +SKIP
    [{'tokens': tensor([[7, 8, 9],
            [4, 0, 0]])}]
    """
    if not isinstance(data, (Dataset, DataIterator)):
        raise TypeError(
            f"iter_torch_batches: data is {a_type(data)}. "
            "Pass a ray.data.Dataset or a ray.data.DataIterator."
        )
    as_integer("iter_torch_batches", "prefetch_batches", prefetch_batches, least=0)
    if batch_size is not None:
        as_integer("iter_torch_batches", "batch_size", batch_size, least=1)
    if local_shuffle_buffer_size is not None:
        as_integer(
            "iter_torch_batches", "local_shuffle_buffer_size", local_shuffle_buffer_size, least=0
        )
        if batch_size is None:
            raise ValueError("iter_torch_batches: local_shuffle_buffer_size needs a batch_size.")
    own_device = train_device()
    if isinstance(device, str) and device == "auto":
        device = own_device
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
    converter = Converter("iter_torch_batches", arguments, device, pin_memory)
    if isinstance(data, Dataset) and own_device is None:
        converter.reader.numbering = Numbering()

    # Ray spends far longer on a batch than we do, so we take whole blocks from it, unless
    # it has to choose each batch's rows or to know which batches the loop has seen.
    checkpointed = _is_checkpointed(data)
    ray_cuts = checkpointed or local_shuffle_buffer_size is not None
    source = data.iter_batches(
        batch_format=None,
        batch_size=batch_size if ray_cuts else None,  # type: ignore[arg-type]
        drop_last=drop_last and ray_cuts,
        # With more, Ray's threads would hand over the rows in a different order each time.
        prefetch_batches=min(prefetch_batches, 1),
        local_shuffle_buffer_size=local_shuffle_buffer_size,
        local_shuffle_seed=local_shuffle_seed,
    )

    def epoch() -> Iterator[Batch]:
        converter.reader.types = _known_types(data) | converter.reader.types
        # Closing Ray's generator stops its executor when the loop ends early.
        is_stored = isinstance(data, MaterializedDataset) and not ray_cuts
        blocks = _stored_blocks(data, prefetch_batches > 0) if is_stored else _generator(source)
        with contextlib.closing(blocks), contextlib.closing(converter):
            # Waiting to fill a short last batch would end Ray's epoch before the loop has seen it.
            size = None if ray_cuts else batch_size
            batches = _blocks.cut_batches(map(converter.read, blocks), size, drop_last)
            jobs = (_job(converter, parts) for parts in batches)
            depth = 0 if checkpointed else prefetch_batches
            with contextlib.closing(_prefetch.ahead(jobs, depth)) as made:
                yield from made if converter.device is None else map(_prefetch.receive, made)

    return _Epochs(epoch)


class _Epochs:
    def __init__(self, epoch: Callable[[], Iterator[Batch]]) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        return self._epoch()


def _generator(source: Iterable[Any]) -> Generator[Any, None, None]:
    yield from source


def _stored_blocks(dataset: Any, prefetches: bool) -> Generator[Any, None, None]:
    """The blocks of a materialized dataset, without the threads that Ray starts for each epoch."""
    bundles = dataset.iter_internal_ref_bundles()
    references = [reference for bundle in bundles for reference in bundle.block_refs]
    for number, reference in enumerate(references):
        if prefetches:  # starts to fetch the next block, if another node has it
            ray.wait(references[number + 1 : number + 2], timeout=0, fetch_local=True)
        yield ray.get(reference)


def _job(converter: Converter, parts: list[_blocks.BlockRows]) -> _prefetch.Job:
    size = sum((part.stop - part.start) * part.row_bytes for part in parts)
    is_costly = converter.moves or size >= _prefetch.THREAD_BYTES
    return _prefetch.Job(functools.partial(converter.convert, parts), is_costly)


def _is_checkpointed(data: Dataset | DataIterator) -> bool:
    """Whether Ray records the rows it hands out, to skip them after a restart."""
    if isinstance(data, Dataset):
        return False
    try:
        data.state_dict()
    except ValueError:
        return False
    return True


def _known_types(data: Dataset | DataIterator) -> dict[str, pa.DataType]:
    """The column types, if they can be had without running the dataset."""
    try:
        schema = data.schema(fetch_if_missing=False) if isinstance(data, Dataset) else None
    except pa.ArrowException:  # the blocks disagree, which matters only within a batch
        return {}
    if schema is None or not isinstance(schema.base_schema, pa.Schema):
        return {}
    return {field.name: field.type for field in schema.base_schema}
