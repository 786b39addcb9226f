import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo allows a function only a few graphs, and the tables here share functions."""
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
