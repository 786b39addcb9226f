"""Marks for what older versions of torch cannot do."""

import pytest
import torch

HAS_OLD_DYNAMO = torch.__version__ < "2.13"
needs_lazy_inputs = pytest.mark.skipif(
    HAS_OLD_DYNAMO, reason="this Dynamo reads an array as soon as it is passed to a function"
)
needs_torch_2_10 = pytest.mark.skipif(
    torch.__version__ < "2.10", reason="a limit of torch 2.9 that docs/versions.md lists"
)
needs_torch_2_12 = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="a limit of torch 2.9 and 2.10 that docs/versions.md lists"
)
needs_hook = pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch has no write hook")
