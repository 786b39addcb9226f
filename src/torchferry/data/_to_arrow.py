"""to_arrow. It imports pyarrow, which the rest of the package does without, when it is called."""

from typing import TYPE_CHECKING

from torchferry._errors import Refusal, missing_extra

if TYPE_CHECKING:
    import pyarrow as pa


def to_arrow(batch: object, /) -> "pa.Table":
    """Make an Arrow table of a batch, for example to write predictions to Parquet.

    Parameters
    ----------
    batch
        A mapping, named tuple or dataclass of columns: tensors on any device, arrays, or lists
        with an item for each row. A number, a string or a 0-d tensor stands for every row, and
        a field that is None is left out.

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
        from torchferry.data._arrow_writer import Writer
    except ModuleNotFoundError as error:
        raise missing_extra("data") from error
    try:
        return Writer().table(batch)
    except Refusal as refusal:
        raise refusal.error("to_arrow", "batch") from None
