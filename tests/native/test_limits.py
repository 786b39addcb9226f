"""Input past the limits is refused, and input within them works, however large."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

from tests.convert.support import objects
from tests.platforms import needs_memory_limit
from torchferry import collate, debug_callback, numpy_op, tensor, to_numpy, to_torch
from torchferry.scipy import Objective

FUNCTIONS = [
    to_numpy,
    to_torch,
    tensor,
    lambda x: tensor(x, pad=0),
    lambda x: tensor(x, layout=torch.jagged),
    lambda x: collate([x, x]),
    lambda x: collate([x, x], pad=0),
    lambda x: to_torch(objects(x, [1.0])),
    numpy_op(np.sin),
]


def nest(depth, leaf=1.0, width=1):
    for _ in range(depth):
        leaf = [leaf] * width
    return leaf


def cycles():
    direct, inner, twice, late = [], [[]], [], [[1.0]]
    direct.append(direct)
    inner[0].append(inner)
    twice.extend([twice, twice])
    late.append(late)
    return [direct, inner, twice, late]


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("index", range(4))
def test_a_cycle_is_refused(function, index):
    with pytest.raises(ValueError, match="list that contains itself"):
        function(cycles()[index])


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("depth", [201, 100_000])
def test_deep_nesting_is_refused(function, depth):
    with pytest.raises(ValueError, match="deeper than 200"):
        function(nest(depth))


def test_nesting_up_to_the_limit_works():
    assert to_numpy(nest(200, torch.ones(()))) == nest(200)
    assert tensor(nest(200)).shape == (1,) * 200
    assert tensor(nest(200, torch.ones(()))).shape == (1,) * 200
    assert collate([nest(200)]) == nest(200)


@pytest.mark.parametrize("leaf", [1.0, np.ones(2), torch.ones(2)])
@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"layout": torch.jagged}])
@pytest.mark.parametrize(("depth", "width"), [(5, 1000), (45, 2), (150, 2)])
def test_a_small_list_that_describes_a_huge_tensor_is_refused(leaf, options, depth, width):
    with pytest.raises(MemoryError, match="too large"):
        tensor(nest(depth, leaf, width), **options)


@pytest.mark.parametrize("data", [range(10**30), np.broadcast_to(1.0, (10**6, 10**6))], ids=type)
def test_other_huge_outputs_are_refused(data):
    for given in (data, [data]):
        with pytest.raises(MemoryError, match="too large"):
            tensor(given)


@pytest.mark.parametrize("options", [{}, {"pad": 0}])
def test_a_huge_number_of_empty_rows_is_not_walked(options):
    assert tensor(nest(50, [], 2), **options).shape == (2,) * 50 + (0,)


def test_a_huge_number_of_empty_jagged_rows_is_not_walked():
    made = tensor(nest(50, [], 2), layout=torch.jagged)
    assert made.values().shape == (4,) + (2,) * 48 + (0,)


@pytest.mark.parametrize("leaf", [1.0, None, [[1.0], [1.0, 2]], np.ones(2), []], ids=str)
@pytest.mark.parametrize("function", [to_torch, tensor, lambda x: to_numpy(x, dtype="float32")])
def test_an_object_array_that_describes_huge_rows_is_refused(function, leaf):
    with pytest.raises(MemoryError, match="too large"):
        function(objects(nest(50, leaf, 2), [1.0]))


def test_an_object_array_of_text_passes_through_however_often_it_repeats():
    array = objects(nest(50, "a", 2))
    assert to_torch({"x": array})["x"] is array


@pytest.mark.parametrize(
    "function",
    [
        numpy_op(lambda x: np.ones(1), out=lambda x: torch.empty(1)),
        lambda x: debug_callback(print, x),
        lambda x: Objective(sum, x),
    ],
)
def test_a_walk_of_every_place_refuses_a_huge_number_of_them(function):
    with pytest.raises(ValueError, match="repeats its parts"):
        function(nest(50, torch.ones(1), 2))
    with pytest.raises(ValueError, match="deeper than 200"):
        function(nest(100_000))


@pytest.mark.parametrize("make", [lambda: nest(150, 1.0, 2), lambda: cycles()[0]])
def test_a_callback_gets_a_list_with_no_tensor_as_it_is(make):
    data, received = make(), []
    debug_callback(received.append, data)
    assert [id(x) for x in received] == [id(data)]


@pytest.mark.parametrize("function", [to_numpy, to_torch, lambda x: collate([x, x])])
def test_shared_parts_are_converted_once(function):
    result = function(nest(150, np.ones(1), 2))  # 2**150 places, 151 objects
    for _ in range(150):
        result = result[1]
    assert result.sum() in (1, 2)


@needs_memory_limit
def test_memory_caps_and_peaks():
    run("""
        import resource, numpy as np, pytest, torch, torchferry

        def kilobytes(name):
            return next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(name))

        def check_peak(data, **options):
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
            before = kilobytes("VmRSS")
            made = torchferry.tensor(data, **options)
            assert (kilobytes("VmHWM") - before) * 1024 < 1.1 * made.nbytes, options

        cycle, reserved = [[1.0]], kilobytes("VmPeak")
        cycle.append(cycle)
        with pytest.raises(ValueError, match="contains itself"):
            torchferry.tensor(cycle, pad=0)
        assert kilobytes("VmPeak") - reserved < 200_000

        check_peak([0.5] * 20_000_000)
        check_peak([1] + [0.5] * 20_000_000)
        check_peak([[1] * 1000, [2] * 10] * 5000, pad=0)
        check_peak([np.ones((1000, 1000))[::-1].T] * 20, dtype=torch.float32)

        cap = kilobytes("VmSize") * 1024 + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        data = 1.0
        for _ in range(30):
            data = [data, data]
        for options in ({}, {"pad": 0}):
            with pytest.raises(MemoryError, match="too large"):
                torchferry.tensor(data, **options)
    """)


def test_elements_past_2_to_the_31_are_read():
    array = np.zeros((2**11 + 1, 2**20), np.uint8)  # Pages that are never touched take no memory.
    array[-1] = 7
    shared = to_torch(to_numpy(to_torch(array)).reshape(-1))
    assert (shared[2**31 - 1], shared[2**31]) == (0, 7)
    for rows in (array[:: 2**11, :2], shared.view(array.shape)[:: 2**11, :2]):
        assert tensor([rows]).tolist() == [[[0, 0], [7, 7]]]


@pytest.mark.slow  # It has to write 2 GiB.
def test_more_than_2_to_the_31_elements():
    row = np.zeros(2**20, np.uint8)
    last = row + 7
    made = tensor([row] * 2**11 + [last])
    assert made.numel() > 2**31
    assert (made[-2, -1], made[-1, 0], made[-1, -1]) == (0, 7, 7)
    assert to_torch(to_numpy(made).reshape(-1))[2**31] == 7
