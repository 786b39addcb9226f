"""to_arrow. It imports pyarrow, which the rest of the package does without, when it is called."""

from typing import TYPE_CHECKING

from torchferry._api import FlatOption, PadOption
from torchferry._errors import Refusal, a_type, missing_extra
from torchferry.data._results import layouts, limits

if TYPE_CHECKING:
    import pyarrow as pa


def to_arrow(
    batch: object,
    /,
    *,
    pad: PadOption = None,
    flat: FlatOption = None,
    schema: "pa.Schema | None" = None,
) -> "pa.Table":
    """Make an Arrow table of a batch, for example to write predictions to Parquet.

    Parameters
    ----------
    batch
        A mapping, named tuple or dataclass of columns: tensors on any device, arrays, or lists
        with an item for each row. A number, a string or a 0-d tensor stands for every row, and
        a field that is None is left out.
    pad, flat
        As in `uncollate`. Those fields become lists, each of its sample's own length.
    schema
        The columns and types of the result, such as those of a ``ParquetWriter``. Without it,
        a field whose values are all missing has no type. With it, a field that is None is null.

    Returns
    -------
    pyarrow.Table
        A copy of the values. Further dimensions become fixed-size lists, rows of several lengths
        become lists, and nested fields become structs. bfloat16 and float8 become float32.

    Examples
    --------
    >>> import torch
    >>> from torchferry.data import to_arrow
    >>> table = to_arrow({"name": ["a", "b"], "scores": torch.eye(2, dtype=torch.bfloat16)})
    >>> table.to_pylist()
    [{'name': 'a', 'scores': [1.0, 0.0]}, {'name': 'b', 'scores': [0.0, 1.0]}]
    """
    try:
        import pyarrow as pa

        from torchferry.data._results.arrow_writer import Writer
    except ModuleNotFoundError as error:
        raise missing_extra("data") from error
    if schema is not None and not isinstance(schema, pa.Schema):
        raise TypeError(f"to_arrow: schema must be a pyarrow.Schema, not {a_type(schema)}.")
    options = layouts.parse_layouts("to_arrow", {"pad": pad, "flat": flat})
    try:
        limits.check_structure(batch)
        batch = layouts.cut(batch, options)
        options.check_names()
        return Writer().table(batch) if schema is None else Writer().table_with(batch, schema)
    except Refusal as refusal:
        raise refusal.error("to_arrow", "batch") from None
