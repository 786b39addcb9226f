"""Hands the C core the Python objects that it calls."""

from torchferry import _memory, _tree
from torchferry._compat import modes, wrappers
from torchferry._containers import open_node
from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry._rules import dtypes
from torchferry._rules.promotion import promote


def configure() -> None:
    """Make the C core ready. It refuses every call until this has run."""
    index = {None: 255} | {dtype: i for i, dtype in enumerate(native.DTYPES)}
    native.configure(
        probes=modes.PROBES,
        forward_level=wrappers.forward_ad_level,
        open_node=open_node,
        refusal=Refusal,
        refuse_nesting=_tree.refuse_nesting,
        shared=_memory.ACTIVE,
        shared_view=_memory.shared_view,
        numpy_dtypes=dtypes.TO_NUMPY,
        promotion=bytes(index[promote(a, b)] for a in native.DTYPES for b in native.DTYPES),
    )
