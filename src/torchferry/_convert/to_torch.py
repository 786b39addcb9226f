"""to_torch for any input and any options."""

import functools
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry import _readers, _tree
from torchferry._containers import open_node
from torchferry._convert import (
    arrays,
    devices,
    encoding,
    ragged,
    records,
    sparse,
    tensor_casts,
    write,
)
from torchferry._convert.devices import Transfer
from torchferry._errors import Refusal, each
from torchferry._readers import ndarrays
from torchferry._readers.source import (
    MISSING,
    Dense,
    OnDevice,
    Ragged,
    Source,
    Sparse,
    Table,
    fresh,
)
from torchferry._rules import dtypes, fill
from torchferry._rules.layout import flattening, padding
from torchferry._rules.layout.flattening import Flattened
from torchferry._rules.layout.padding import Padded
from torchferry._rules.options import Options


def structure(x: object, options: Options) -> Any:
    """`x` with every array leaf as a tensor, where it has a tensor form."""
    if options.device is not None and options.has_layout():
        # Fields are laid out where they are, and then move together.
        made = structure(x, options._replace(device=None))
        copy = False if options.copy is False else None
        return structure(made, Options(options.function, device=options.device, copy=copy))
    transfer = None if options.device is None else Transfer(options.device)

    def convert(value: object, options: Options = options) -> object:
        return leaf(options, value, transfer, is_alone=value is x)

    if type(x) is np.ndarray or type(x) is torch.Tensor:
        result = convert(x)
    elif options.by_name is None and not options.has_layout():
        result = _tree.map_leaves(convert, x)
    else:
        result = _tree.map_fields(convert, x, options, Options.fields, records.rebuild)
    result = records.alone(result)
    options.check_names()
    return result if transfer is None else transfer.complete(result)


def leaf(
    options: Options, x: object, transfer: Transfer | None = None, is_alone: bool = False
) -> object:
    """One leaf, or one column of a table. Alone, an array with no tensor form is refused."""
    if options.vocabulary is not None:
        source = x if isinstance(x, torch.Tensor) else _readers.read(x, options)
        # The columns of a table come here one by one.
        if isinstance(source, (torch.Tensor, Dense, Ragged)):
            source, options = encoding.encoded(source, options), options._replace(casts=None)
        x = x if source is None else source
    if isinstance(x, torch.Tensor):
        return _finish(_tensor(x, options, transfer), options, transfer)
    source = _readers.read(x, options)
    if source is None:
        return x
    result = _source(source, options, transfer)
    if isinstance(result, (torch.Tensor, Padded, Flattened, dict)):
        return result
    if "flat" in options.named:
        raise padding.no_rows("flat")
    if is_alone or ("dtypes" in options.named and not isinstance(result, list)):
        raise _no_tensor_form(result, options)
    if isinstance(result, np.ndarray):
        ndarrays.refuse_bytes(result.dtype)
    return x if isinstance(x, np.generic) else result


def _source(source: Source, options: Options, transfer: Transfer | None) -> Any:
    if isinstance(source, Table):
        node = open_node(source.columns)
        assert node is not None
        by_column = options.fields(node.keys)
        convert = functools.partial(leaf, transfer=transfer)
        return records.rebuild(node, each(convert, node.keys, by_column, node.children), options)
    if isinstance(source, Sparse):
        matrix = source.matrix
        if options.nan_is_missing and dtypes.number_kind(matrix.dtype) in ("f", "c"):
            matrix = _sparse_without_nan(matrix, options)
        return _deliver(sparse.scipy_to_torch(matrix, options), options, transfer)
    if isinstance(source, OnDevice):
        if source.reason:
            options.allow_copy(source.reason)
            options = options.copied()
        return leaf(options, source.tensor, transfer)
    if isinstance(source, Dense):
        source = encoding.ticks(source, options)
    found = _readers.numbers(source, options)
    dtype = None if found is None else dtypes.native(options.array_dtype(found.dtype))
    if found is None or dtype not in dtypes.TO_TORCH:
        if isinstance(source, Dense):
            return arrays.as_array(source, source.dtype, options)
    elif isinstance(found, Dense):
        return _finish(arrays.as_tensor(found, dtype, options), options, transfer)
    elif options.pad is not None:
        options.allow_copy("has rows of several lengths")
        found = (
            found if options.arrangement is None else ragged.truncated(found, options.arrangement)
        )
        rows = dtypes.view_as_tensor(write.padded(found, dtype, options))
        return _finish(rows, options, transfer, found)
    elif options.flat is not None:
        return ragged.flattened(found, dtype, options)
    assert isinstance(found, Ragged)
    return each(lambda row: _source(row, options, transfer), count(), _rows(found, options))


def _rows(source: Ragged, options: Options) -> list[Dense | Ragged]:
    """The rows of `source`. Given a fill value, a missing one is empty."""
    if options.fill_value is None:
        return source.filled_rows()  # each of which is refused in its place
    inner = () if source.flat is None else source.flat.shape[1:]
    return [row or fresh(np.empty((0, *inner), source.dtype), MISSING) for row in source.rows]


def _sparse_without_nan(matrix: Any, options: Options) -> Any:
    """A SciPy sparse array with ``options.fill_value`` for each NaN."""
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    is_nan = np.isnan(entries.data)
    if not is_nan.any():
        return matrix
    options.allow_copy(MISSING)
    dtype = options.array_dtype(matrix.dtype)
    if options.fill_value is None:
        first = tuple(int(axis[is_nan.argmax()]) for axis in entries.coords)
        raise fill.missing_values(int(is_nan.sum()), first, dtype, "fill_value" in options.keywords)
    fill.check("fill_value", options.fill_value, dtype)
    entries.data[is_nan] = options.fill_value
    return (
        entries.tobsr(matrix.blocksize)
        if matrix.format == "bsr"
        else entries.asformat(matrix.format)
    )


def _tensor(tensor: torch.Tensor, options: Options, transfer: Transfer | None) -> torch.Tensor:
    dtype = options.tensor_dtype(tensor.dtype)
    options.allow_cast(tensor.dtype, dtype)
    moves = transfer is not None and not devices.is_on(tensor, transfer.device)
    if options.nan_is_missing:
        tensor = tensor_casts.without_nan(tensor, dtype, options)
    if dtype != tensor.dtype or (options.copy and not moves):
        return tensor_casts.cast(tensor, dtype, options)
    return tensor


def _finish(
    tensor: torch.Tensor, options: Options, transfer: Transfer | None, rows: Ragged | None = None
) -> object:
    """Give `tensor`, which holds `rows` if those are ragged, its Pad or Flat, and its device."""
    pad, value = options.arrangement, options.pad
    option = "pad" if options.flat is None else "flat"
    if (pad is None and options.flat is None) or (tensor.ndim < 2 and option not in options.named):
        return _deliver(tensor, options, transfer)
    if tensor.ndim < 2 or tensor.layout != torch.strided:
        raise padding.no_rows(option)
    if options.flat is not None:
        axis = flattening.axis_of(options.flat, tensor.ndim - 1)
        if axis or not tensor.is_contiguous():
            options.allow_copy("has rows that do not lie end to end")
        lengths = np.full(len(tensor), tensor.shape[axis + 1], np.int64)
        values = tensor.movedim(0, axis).flatten(axis, axis + 1)
        return Flattened(values, lengths, options.flat, axis)
    assert pad is not None and value is not None
    shape = padding.shape_for(pad, tensor.shape[1:])
    if shape != list(tensor.shape[1:]):
        options.allow_copy("is to be padded or cut")
        fill.check("pad", value, tensor.dtype)
    if not padding.acts(pad):
        return tensor
    found = ragged.sample_lengths(tensor if rows is None else rows, tuple(tensor.shape), pad)
    on_device = torch.tensor(found, dtype=torch.int64, device=tensor.device)
    return padding.arrange(tensor, on_device, pad, value, options.fill_value)


def _deliver(result: Any, options: Options, transfer: Transfer | None) -> Any:
    """Hand a tensor to the transfer, if it is not on the device of that."""
    if transfer is None or not isinstance(result, torch.Tensor):
        return result
    if devices.is_on(result, transfer.device):
        return result
    if result.is_meta:
        raise Refusal(ValueError, "is on the meta device, so it has no values to move.")
    if options.copy is False:
        options.allow_copy(f"is on {result.device}, and the device asked for is {transfer.device}")
    return transfer.add(result)


def _no_tensor_form(result: Any, options: Options) -> Refusal:
    if isinstance(result, list):
        return Refusal(
            TypeError,
            "has ragged rows, which one tensor cannot hold. Pass pad=, for example pad=0, "
            "or pass it to torchferry.tensor with layout=torch.jagged.",
        )
    if "dtypes" in options.named:
        advice = "It does not hold numbers, so drop it from dtypes=."
    elif dtypes.number_kind(result.dtype):
        advice = 'Pass dtype=, for example dtype="float64".'
    elif result.dtype.kind != "O":
        advice = ndarrays.explain_bytes(result.dtype) or "Encode it as numbers first."
    elif _readers.numbers(_readers.source.view(result), options._replace(fill_value=0)) is not None:
        advice = 'Pass dtype=, for example dtype="float64", and fill_value= for any None.'
    else:
        kinds = dict.fromkeys(type(item).__name__ for item in result.flat[:1000])
        advice = f"It holds {', '.join(kinds) or 'nothing'}. Encode it as numbers first."
    return Refusal(TypeError, f"has dtype {result.dtype}, which a tensor cannot have. {advice}")
