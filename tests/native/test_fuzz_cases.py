"""The fuzzer's comparisons, on seeded random bytes and on what it has found."""

import random

import numpy as np
import pytest
import torch

from fuzz.cases import check
from tests.building.strategies import twin
from torchferry import tensor


@pytest.mark.parametrize("seed", range(4))
def test_the_core_agrees_with_its_twin(seed):
    generator = random.Random(seed)
    for _ in range(500):
        check(generator.randbytes(300))


@pytest.mark.parametrize("build", [tensor, twin])
class TestFindings:
    def test_an_empty_list_has_one_dimension(self, build):
        with pytest.raises(ValueError, match=r"data\[1\]"):
            build([np.zeros((0, 4)), []])

    def test_an_empty_list_counts_as_a_float(self, build):
        assert build([np.zeros(0, bool), []]).dtype == torch.float32

    def test_a_float_fits_if_it_does_once_truncated(self, build):
        assert build([-0.9, 255.9], dtype=torch.uint8).tolist() == [0, 255]
        assert build([-0.9], dtype=torch.uint64).tolist() == [0]

    def test_a_pad_value_does_not_become_infinite(self, build):
        with pytest.raises(ValueError, match="pad="):
            build([np.ones(1, np.float16), []], pad=-1e9)
