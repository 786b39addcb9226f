"""map_batches."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
import torch
from ray.data import Dataset, TaskPoolStrategy

from torchferry._api import (
    Categories,
    DeviceOption,
    DTypeOption,
    FillOption,
    FlatOption,
    PadOption,
    StackOption,
)
from torchferry._errors import Refusal, a_type
from torchferry._rules.options import Options
from torchferry.data import _prefetch
from torchferry.data._categories import Numbering
from torchferry.ray import _outputs
from torchferry.ray._batch import Converter


def map_batches(
    dataset: Dataset,
    fn: Callable[..., Any],
    /,
    *,
    batch_size: int | None = 256,
    inputs: str | Sequence[str] | None = None,
    keep: str | Sequence[str] = (),
    dtypes: DTypeOption = None,
    device: DeviceOption = "auto",
    pad: PadOption = None,
    fill_value: FillOption = None,
    copy: bool | None = None,
    dtype: DTypeOption = None,
    categories: Categories = "values",
    nan_is_missing: bool = False,
    flat: FlatOption = None,
    stack: StackOption = None,
    fn_args: Iterable[Any] | None = None,
    fn_kwargs: Mapping[str, Any] | None = None,
    fn_constructor_args: Iterable[Any] | None = None,
    fn_constructor_kwargs: Mapping[str, Any] | None = None,
    **ray_options: Any,
) -> Dataset:
    """Run a torch function or module over a dataset, on a pool of workers.

    Each worker loads `fn` once and calls it without gradients. A module is moved to the
    worker's device and put in eval mode there; the driver's module does not change.

    Parameters
    ----------
    dataset : ray.data.Dataset
        The rows.
    fn : callable, module or class
        Takes a batch like those of `iter_torch_batches`, and may write to it. Returns or
        yields a tensor, which becomes the column "output"; a tuple, which becomes
        "output_0", "output_1" and so on; or a mapping, named tuple or dataclass, whose
        fields become columns. A class is instantiated on each worker.
    batch_size : int or None
        Most rows in a batch. None makes one batch of each block.
    inputs : str or sequence of str, optional
        Columns to pass as positional arguments, in place of the whole batch.
    keep : str or sequence of str
        Input columns to carry into the output as they are, such as an id.
    dtypes, pad, fill_value, copy, dtype, categories, nan_is_missing, flat, stack
        As in `iter_torch_batches`.
    device : torch.device or str
        "auto" is the GPU that Ray gave the worker (see `num_gpus`), else the CPU.
    fn_args, fn_kwargs
        More arguments for each call.
    fn_constructor_args, fn_constructor_kwargs
        The arguments of the constructor, if `fn` is a class.
    **ray_options
        Passed to `ray.data.Dataset.map_batches`, such as `compute` and `num_gpus`.

    Returns
    -------
    ray.data.Dataset
        The outputs, computed lazily. Arrow lacks bfloat16 and float8, so they are stored
        as float32, which holds them exactly.

    Examples
    --------
    >>> import ray.data
    >>> import torch
    >>> from torchferry.ray import map_batches
    >>> rows = [{"id": 5, "x": -1.0}]
    >>> relu = torch.nn.ReLU()
    >>> map_batches(ray.data.from_items(rows), relu, inputs="x", keep="id").take()  # doctest: +SKIP
    [{'id': 5, 'output': 0.0}]
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"map_batches: dataset is {a_type(dataset)}, not a ray.data.Dataset.")
    if not callable(fn):
        raise TypeError(f"map_batches: fn is {a_type(fn)}, which is not callable.")
    for name in ("batch_format", "zero_copy_batch"):
        if name in ray_options:
            raise TypeError(f"map_batches: fn always gets tensors, so leave out {name}.")
    if inspect.isclass(fn):
        load = functools.partial(fn, *(fn_constructor_args or ()), **(fn_constructor_kwargs or {}))
    elif fn_constructor_args is not None or fn_constructor_kwargs is not None:
        raise ValueError("map_batches: constructor arguments were given, but fn is not a class.")
    else:
        load = functools.partial(_itself, fn)
    arguments = {
        "dtype": dtype,
        "dtypes": dtypes,
        "pad": pad,
        "fill_value": fill_value,
        "copy": copy,
        "categories": categories,
        "nan_is_missing": nan_is_missing,
        "flat": flat,
        "stack": stack,
    }
    converter = Converter("map_batches", arguments)
    converter.reader.numbering = numbering = Numbering()
    if _asks_for_codes(categories):  # every worker holds its blocks to the first
        for block in dataset.limit(1).iter_batches(batch_size=None, batch_format=None):
            converter.read(block)
    job = _Job(
        load,
        tuple(fn_args or ()),
        dict(fn_kwargs or {}),
        None if inputs is None else _names(inputs),
        _names(keep),
        None if device is None or device == "auto" else torch.device(device),
        arguments,
        numbering,
    )
    udf = _make_udf(job, getattr(fn, "__name__", type(fn).__name__), ray_options.get("compute"))
    return dataset.map_batches(udf, batch_size=batch_size, batch_format=None, **ray_options)


class _Job(NamedTuple):
    """What the driver sends to each worker."""

    load: Callable[[], Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[str] | None
    keep: list[str]
    device: torch.device | None  # None leaves the choice to the worker
    arguments: dict[str, Any]
    numbering: Numbering


def _asks_for_codes(categories: Any) -> bool:
    if isinstance(categories, Mapping):
        return any(map(_asks_for_codes, categories.values()))
    return isinstance(categories, str) and categories == "codes"


def _itself(fn: Any) -> Any:
    return fn


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _columns_of(inputs: list[str], options: Options, arguments: dict[str, Any]) -> list[Any]:
    """The columns that `inputs` are made of. An input may be a stack, or stand beside a column."""
    made_of: dict[Hashable, Iterable[Hashable]] = dict(options.stacks or {})
    for layouts in (arguments["pad"], arguments["flat"]):
        for column, layout in layouts.items() if isinstance(layouts, Mapping) else ():
            for kind in ("mask", "lengths", "offsets", "positions", "owners"):
                made_of.setdefault(getattr(layout, kind, None), [column])
    return [column for name in inputs for column in made_of.get(name, [name])]


def _make_udf(job: _Job, name: str, compute: Any) -> Any:
    """A class for Ray's actors or a function for its tasks. Ray shows `name` in its plans."""
    if not isinstance(compute, TaskPoolStrategy):
        return type(name, (_Worker,), {"__init__": lambda self: _Worker.__init__(self, job)})
    workers: list[_Worker] = []

    def task(block: Any) -> Iterator[pa.Table]:
        if not workers:
            workers.append(_Worker(job))
        yield from workers[0](block)

    task.__name__ = name
    return task


class _Worker:
    def __init__(self, job: _Job) -> None:
        has_gpu = bool(ray.get_gpu_ids()) and torch.cuda.is_available()
        device = job.device or torch.device("cuda" if has_gpu else "cpu")
        # A batch that goes to a device is copied, whatever `copy` says.
        arguments = job.arguments if device.type == "cpu" else job.arguments | {"copy": None}
        self.job = job
        self.converter = Converter("map_batches", arguments, device)
        self.converter.reader.numbering = job.numbering
        self._input_columns = _columns_of(job.inputs or [], self.converter.options, job.arguments)
        self.fn = job.load()
        if isinstance(self.fn, torch.nn.Module):
            self.fn.to(device).eval()

    def __call__(self, block: Any) -> Iterator[pa.Table]:
        table = _outputs.as_table(block)
        kept = {name: _column(table, name, "keep") for name in self.job.keep}
        if self.job.inputs is None:
            batch = self.converter.convert_table(table)
            args = [batch]
        else:
            used = {name: _column(table, name, "inputs") for name in self._input_columns}
            # A mask that the data has is padded, and not made.
            used |= {name: table[name] for name in self.job.inputs if name in table.column_names}
            batch = self.converter.convert_table(pa.table(used))
            args = [batch[name] for name in self.job.inputs]
        if self.converter.device is not None:
            _prefetch.receive(batch)
        for result in self._results(args, _describe(batch)):
            try:
                output = _outputs.to_table(result, kept, table.num_rows)
            except Refusal as refusal:
                raise refusal.error("map_batches", "output") from None
            yield output

    @torch.no_grad()
    def _results(self, args: list[Any], description: str) -> Iterator[Any]:
        try:
            result = self.fn(*args, *self.job.args, **self.job.kwargs)
            if inspect.isgenerator(result):
                yield from result
            else:
                yield result
        except Exception as error:
            error.add_note(f"map_batches: fn failed on a batch with the columns {description}.")
            if self.job.inputs is None and isinstance(self.fn, torch.nn.Module):
                error.add_note('It was given a dict. To give it tensors, pass inputs="column".')
            raise


def _column(table: pa.Table, name: str, argument: str) -> pa.ChunkedArray:
    if name not in table.column_names:
        raise ValueError(
            f"map_batches: batch has no column {name!r}, which {argument}= names. "
            f"Its columns are {table.column_names}."
        )
    return table.column(name)


def _describe(value: Any) -> str:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"{value.dtype} {tuple(value.shape)}"
    if not isinstance(value, dict):
        return a_type(value)
    return "{" + ", ".join(f'"{name}": {_describe(v)}' for name, v in value.items()) + "}"
