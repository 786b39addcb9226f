"""to_torch for any input and any options."""

import functools
from itertools import count
from typing import Any

import numpy as np
import torch

from torchferry import _readers, _tree
from torchferry._containers import open_node
from torchferry._convert import arrays, devices, records, sparse, tensor_casts, write
from torchferry._convert.devices import Transfer
from torchferry._errors import Refusal, each
from torchferry._readers import ndarrays
from torchferry._readers.source import MISSING, Dense, OnDevice, Ragged, Source, Sparse, Table
from torchferry._rules import dtypes, fill
from torchferry._rules.layout import padding
from torchferry._rules.layout.padding import Padded
from torchferry._rules.options import Options


def structure(x: object, options: Options) -> Any:
    """`x` with every array leaf as a tensor, where it has a tensor form."""
    transfer = None if options.device is None else Transfer(options.device)

    def convert(value: object, options: Options = options) -> object:
        return leaf(options, value, transfer, is_alone=value is x)

    if type(x) is np.ndarray or type(x) is torch.Tensor:
        result = convert(x)
    elif options.by_name is None and options.arrangement is None:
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
    if isinstance(x, torch.Tensor):
        return _finish(_tensor(x, options, transfer), options, transfer)
    source = _readers.read(x, options)
    if source is None:
        return x
    result = _source(source, options, transfer)
    if isinstance(result, (torch.Tensor, Padded, dict)):
        return result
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
    found = _readers.numbers(source, options)
    dtype = None if found is None else dtypes.native(options.array_dtype(found.dtype))
    if found is None or dtype not in dtypes.TO_TORCH:
        if isinstance(source, Dense):
            return arrays.as_array(source, source.dtype, options)
    elif isinstance(found, Dense):
        return _finish(arrays.as_tensor(found, dtype, options), options, transfer)
    elif options.pad is not None:
        options.allow_copy("has rows of several lengths")
        rows = dtypes.view_as_tensor(write.padded(found, dtype, options))
        return _finish(rows, options, transfer, found)
    assert isinstance(found, Ragged)
    return each(lambda row: _source(row, options, transfer), count(), found.filled_rows())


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
    """Give `tensor`, which holds `rows` if those are ragged, its Pad and its device."""
    pad, value = options.arrangement, options.pad
    if pad is None or value is None or (tensor.ndim < 2 and "pad" not in options.named):
        return _deliver(tensor, options, transfer)
    if tensor.ndim < 2 or tensor.layout != torch.strided:
        raise padding.no_rows()
    if padding.width_for(pad, tensor.shape[1]) != tensor.shape[1]:
        options.allow_copy("is to be padded")
        fill.check("pad", value, tensor.dtype)
    lengths = np.full(len(tensor), tensor.shape[1]) if rows is None else rows.row_lengths()
    on_device = torch.tensor(lengths, dtype=torch.int64, device=tensor.device)
    result = padding.arrange(tensor, on_device[:, None], pad, value, options.fill_value)
    if not isinstance(result, Padded):
        return _deliver(result, options, transfer)
    siblings = {k: _deliver(v, options.copied(), transfer) for k, v in result.siblings.items()}
    return Padded(_deliver(result.rows, options, transfer), siblings)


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
