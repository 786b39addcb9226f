"""A lambda pickles wherever a function is kept, and a copy shares it."""

import copy
import pickle

import numpy as np
import pytest
import torch

import torchferry


def objective(function):
    return pytest.importorskip("torchferry.scipy").Objective(function, torch.ones(()).double())


@pytest.mark.parametrize(
    ("wrap", "call"),
    [
        (torchferry.numpy_op, lambda f: f(torch.ones(()))),
        (torchferry.numpy_function, lambda f: f(np.ones(()))),
        (objective, lambda f: f.fun(np.ones(1))),
    ],
    ids=["numpy_op", "numpy_function", "Objective"],
)
def test_a_lambda_is_pickled_by_value_and_shared_by_copies(wrap, call):
    gain = [2.0]
    wrapped = wrap(lambda x: gain[0] * x)
    clones = [pickle.loads(pickle.dumps(wrapped)), copy.copy(wrapped), copy.deepcopy(wrapped)]
    gain[0] = 3.0
    assert [float(call(clone)) for clone in clones] == [2, 3, 3]
