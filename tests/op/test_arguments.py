"""Arguments agree in units and labels, promote, and keep their attributes, as everywhere else."""

import itertools
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch

import torchferry
from torchferry import numpy_op

add = numpy_op(np.add)


def compiled(f):
    return torch.compile(lambda *args: f(*args), backend="aot_eager")


def unit(library):
    if library == "astropy":
        return pytest.importorskip("astropy.units").Quantity
    if library == "pint":
        return pytest.importorskip("pint").get_application_registry().Quantity
    xr = pytest.importorskip("xarray")
    return lambda values, name: xr.DataArray(values, attrs={"units": name})


@pytest.mark.parametrize("library", ["astropy", "pint", "xarray"])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_units_must_agree(library, wrap):
    km, m = (unit(library)(np.ones(2), name) for name in ("km", "m"))
    assert wrap(add)(km, km).tolist() == [2, 2]
    for other in (m, [m], torch.ones(2)):
        with pytest.raises(ValueError, match="add: argument 1 has .*unit"):
            wrap(add)(km, other)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_units_must_agree_with_no_signature(wrap):
    km, m = (unit("astropy")(np.ones(2), name) for name in ("km", "m"))
    op = wrap(numpy_op(lambda a, b: a + b["x"]))
    assert op(km, {"x": km}).tolist() == [2, 2]
    with pytest.raises(ValueError, match=r'argument 1\["x"\] has the unit m'):
        op(km, {"x": m})


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_series_are_aligned_as_pandas_does(wrap):
    a, b = pd.Series([1, 2], ["a", "b"]), pd.Series([10, 20], ["b", "a"])
    assert wrap(add)(a, b).tolist() == (a + b).tolist()
    with pytest.raises(ValueError, match="argument 1 lacks the label 'b'"):
        wrap(add)(a, pd.Series([1, 2], ["a", "c"]))
    with pytest.raises(ValueError, match="in another order"):
        wrap(add)(pd.Series([1, 2]), pd.Series([1, 2], [1, 0]))


def test_only_dimensions_that_correspond_are_aligned():
    a, b = pd.Series([1, 2], ["a", "b"]), pd.Series([10, 20], ["y", "x"])
    assert numpy_op(np.outer, signature="(n),(m)->(n,m)")(a, b).tolist() == [[10, 20], [20, 40]]


def test_named_dimensions_are_aligned_as_xarray_does():
    xr = pytest.importorskip("xarray")
    a = xr.DataArray([[1, 2], [3, 4]], {"site": ["p", "q"]}, ("time", "site"))
    for b in (a.T, a[0, ::-1]):
        assert add(a, b).tolist() == (a + b).values.tolist()
    with pytest.raises(ValueError, match="dimension 'time' where .* 'site'"):
        add(a, a[:, 0])


def test_promotion_is_that_of_tensor():
    names = "bool uint8 int8 uint16 int32 uint32 int64 bfloat16 float16 float8_e4m3fn float32"
    for pair in itertools.combinations([getattr(torch, name) for name in names.split()], 2):
        operands = [torch.ones(2).to(dtype) for dtype in pair]
        result = add(*operands)
        assert (result.dtype, result.float().tolist()) == (
            torchferry.tensor(operands).dtype,
            [2, 2],
        )


def test_integers_that_no_dtype_holds_need_a_dtype():
    operands = np.ones(1, np.uint64), np.ones(1, np.int64)
    with pytest.raises(TypeError, match="add: the call mixes .* Pass dtype="):
        add(*operands)
    assert numpy_op(np.add, dtype="float64")(*operands).tolist() == [2]


class Scaled(namedtuple("Scaled", "value")):
    pass


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_named_tuple_keeps_an_extra_attribute(wrap):
    op = numpy_op(lambda s: s.value * s.factor, out=lambda s: s.value)
    op.register_vjp(lambda x, y, g: (Scaled(g * x[0].factor),))
    scaled = Scaled(torch.ones(2, requires_grad=True))
    scaled.factor = 3.0
    result = wrap(op)(scaled)
    (gradient,) = torch.autograd.grad(result.sum(), scaled.value)
    assert result.tolist() == gradient.tolist() == [3, 3]


def product(x, pair):
    assert type(pair[0]) is type(pair[1]) is np.ndarray
    return x * pair[0] * pair[1]


@pytest.mark.parametrize("out", [None, lambda x, pair: torch.empty_like(x)])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_foreign_arrays_are_read_without_a_signature_too(out, is_compiled):
    pd, xr, pa = map(pytest.importorskip, ("pandas", "xarray", "pyarrow"))
    op, x = numpy_op(product, out=out), torch.ones(2, dtype=torch.float64)
    f = torch.compile(lambda *args: op(*args), backend="eager") if is_compiled else op
    a, b = pd.Series({"a": 1.0, "b": 2}), pd.Series({"b": 10.0, "a": 20})
    assert f(x, [a, b]).tolist() == [20, 20]
    assert f(x, [a.to_xarray(), b.to_xarray()]).tolist() == [20, 20]
    assert f(x, [pa.chunked_array([[1.0], [2.0]]), a]).tolist() == [1, 4]
    with pytest.raises(ValueError, match="missing"):
        f(x, [a, pa.array([1.0, None])])
    with pytest.raises(ValueError, match="unit km"):
        f(x, [xr.DataArray([1.0, 2], attrs={"units": unit}) for unit in ("km", "m")])


def test_a_series_may_be_the_only_argument_and_tables_and_text_stay_static():
    pd = pytest.importorskip("pandas")
    assert numpy_op(lambda x: np.exp(x))(pd.Series([0.0])).tolist() == [1]
    op = numpy_op(lambda x, frame, names: x * frame[names.iloc[0]].to_numpy())
    assert op(torch.ones(1), pd.DataFrame({"a": [3.0]}), pd.Series(["a"])).tolist() == [3]
