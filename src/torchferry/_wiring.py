"""Hands the C core the Python objects that it calls."""

from torchferry import _dtypes, _tree
from torchferry import _torch_internals as internals
from torchferry._build.promotion import promote
from torchferry._convert import readonly
from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry._nodes import open_node


def configure() -> None:
    """Make the C core ready. It refuses every call until this has run."""
    index = {None: 255} | {dtype: i for i, dtype in enumerate(native.DTYPES)}
    native.configure(
        probes=internals.INTERCEPTION_PROBES,
        forward_level=internals.forward_ad_level,
        open_node=open_node,
        refusal=Refusal,
        refuse_nesting=_tree.refuse_nesting,
        shared=readonly.ACTIVE,
        shared_view=readonly.shared_view,
        numpy_dtypes=_dtypes.TO_NUMPY,
        promotion=bytes(index[promote(a, b)] for a in native.DTYPES for b in native.DTYPES),
    )
