"""The fuzzer's comparisons, on seeded random bytes."""

import random

import pytest

from fuzz.cases import check


@pytest.mark.parametrize("seed", range(4))
def test_the_core_agrees_with_its_twin(seed):
    generator = random.Random(seed)
    for _ in range(500):
        check(generator.randbytes(300))
