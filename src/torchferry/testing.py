"""Checks for the ops that users define."""

import functools
import types
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from torchferry._errors import a_type
from torchferry._op.autodiff.points import is_differentiable
from torchferry._op.calls import structure
from torchferry._op.calls.outputs import CannotStack
from torchferry._op.calls.rules import is_missing_derivative

__all__ = ["check_op"]

_Tensors = Sequence[torch.Tensor]


def check_op(
    op: Callable[..., object],
    /,
    *example_inputs: object,
    kwargs: Mapping[str, object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    skip: Collection[str] = (),
) -> None:
    """Check an op's rules against finite differences, and its results across transforms.

    The checks are ``"repeat"`` (two calls agree), ``"backward"``, ``"forward AD"``,
    ``"double backward"``, ``"vmap"``, ``"grad"``, ``"jvp"``, ``"hessian"``, ``"vmap(grad)"``,
    ``"functionalize"``, ``"compile"`` and ``"export"``. They run in double precision.

    Parameters
    ----------
    op : callable
        An op from `numpy_op`.
    *example_inputs
        Small positional arguments, at a point where the op is smooth. Derivatives are checked
        by the tensors that require grad or, if none does, by all that have a derivative.
    kwargs : mapping, optional
        Static keyword arguments.
    rtol, atol : float, optional
        Tolerances. The defaults suit the precision of the outputs.
    skip : collection of str
        The names of checks to leave out.

    Raises
    ------
    AssertionError
        With the name of each check that failed, and why.

    Examples
    --------
    >>> import numpy as np, torch, torchferry
    >>> from torchferry.testing import check_op
    >>> sin = torchferry.numpy_op(np.sin)
    >>> _ = sin.register_vjp(lambda inputs, output, grad: grad * inputs[0].sin())
    >>> check_op(sin, torch.ones(2), skip=["compile", "export"])  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: check_op: sin failed: backward, forward AD...
    """
    if not callable(op):
        raise TypeError(f"check_op: op must be callable, but it is {a_type(op)}.")
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := set(skip) - _CHECKS.keys():
        raise ValueError(f"check_op: skip= names {sorted(unknown)}; the checks are {[*_CHECKS]}.")
    failures: dict[str, Exception] = {}
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        case = _Case(op, example_inputs, kwargs or {}, rtol, atol)
        for name, (check, needs_derivative) in _CHECKS.items():
            if name in skip or (needs_derivative and not case.wrt):
                continue
            try:
                check(case)
            except Exception as error:  # the report is of use only if it covers every check
                failures[name] = error
    if failures:
        details = "".join(f"\n\n{name}: {type(e).__name__}: {e}" for name, e in failures.items())
        summary = f"check_op: {getattr(op, '__name__', op)} failed: {', '.join(failures)}"
        raise AssertionError(summary + details) from next(iter(failures.values()))


class _Results(structure.Splitter):
    """Finds the tensors of an op's result in the same way with and without Dynamo."""

    is_traced = True


class _Case:
    """An op as a function from tensors to tensors, with two sets of inputs."""

    def __init__(
        self,
        op: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        splitter = structure.Splitter()
        layout, objects = splitter.split(args, arrays_as_tensors=True), splitter.objects

        def flat(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            results = _Results()
            results.split(op(*structure.join(layout, iter(tensors), objects), **kwargs), False)
            return tuple(results.tensors)

        self.flat = flat
        self.first = [_in_double(tensor.detach()) for tensor in splitter.tensors]
        outputs = [output for output in flat(*self.first) if is_differentiable(output)]
        self.wrt = [i for i, tensor in enumerate(splitter.tensors) if tensor.requires_grad]
        if not outputs:
            self.wrt = []
        elif not self.wrt:
            self.wrt = [i for i in range(len(self.first)) if self._has_derivative(i)]
        # A tracer can bake a result in, which shows only at another input.
        self.second = [
            x * 0.99 if is_differentiable(x) and (i in self.wrt or not self.wrt) else x
            for i, x in enumerate(self.first)
        ]
        eps = max([torch.finfo(output.dtype).eps for output in outputs], default=0.0)
        self.step = max(eps ** (1 / 3), 1e-6)
        self.rtol = max(eps ** (1 / 3), 1e-4) if rtol is None else rtol
        self.atol = max(eps ** (1 / 3), 1e-6) if atol is None else atol
        self.point = tuple(self.first[i] for i in self.wrt)
        self.directions = _random_like(self.point)
        self.weights = _random_like(outputs)

    def _has_derivative(self, index: int) -> bool:
        if not is_differentiable(self.first[index]):
            return False
        inputs = [x.clone().requires_grad_(i == index) for i, x in enumerate(self.first)]
        outputs = [output for output in self.flat(*inputs) if output.requires_grad]
        try:
            torch.autograd.grad(outputs, inputs[index], _random_like(outputs))
        except Exception as error:  # any other fault is for the checks to report
            return not is_missing_derivative(error)
        return True

    def smooth(self, *point: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The differentiable outputs, as a function of the inputs `wrt`."""
        moved = dict(zip(self.wrt, point, strict=True))
        outputs = self.flat(*[moved.get(i, x) for i, x in enumerate(self.first)])
        return tuple(output for output in outputs if is_differentiable(output))

    def loss(self, point: _Tensors) -> torch.Tensor:
        pairs = zip(self.smooth(*point), self.weights, strict=True)
        return torch.stack([(output * weight).real.sum() for output, weight in pairs]).sum()

    def leaves(self, inputs: _Tensors | None = None) -> tuple[torch.Tensor, ...]:
        return tuple((inputs or self.first)[i].clone().requires_grad_() for i in self.wrt)

    def gradient(self, inputs: _Tensors | None = None) -> _Tensors:
        leaves = self.leaves(inputs)
        return torch.autograd.grad(self.loss(leaves), leaves)

    def assert_close(self, actual: object, expected: object) -> None:
        torch.testing.assert_close(actual, expected, rtol=self.rtol, atol=self.atol, equal_nan=True)

    def compare_numerically(self, check: Callable[..., bool], **options: bool) -> None:
        # Whole Jacobians make the clearest message, but take two calls per element.
        large = sum(x.numel() for x in self.point) > 100
        tolerances = {"eps": self.step, "rtol": self.rtol, "atol": self.atol}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            check(self.smooth, self.leaves(), fast_mode=large, **tolerances, **options)


def _in_double(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64)) if is_differentiable(x) else x


def _random_like(tensors: _Tensors) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(
        torch.randn(x.shape, dtype=x.dtype, device="cpu", generator=generator).to(x.device)
        for x in tensors
    )


def _second_order(check: Callable[[_Case], None]) -> Callable[[_Case], None]:
    """A rule may call an op that has no rule. The second derivative then raises, as it should."""

    def run(case: _Case) -> None:
        try:
            check(case)
        except NotImplementedError as error:
            if not is_missing_derivative(error):
                raise

    return run


def _repeat(case: _Case) -> None:
    before = case.flat(*case.first)
    case.flat(*case.second)
    case.assert_close(case.flat(*case.first), before)


def _backward(case: _Case) -> None:
    case.compare_numerically(torch.autograd.gradcheck)


def _forward_ad(case: _Case) -> None:
    case.compare_numerically(
        torch.autograd.gradcheck,
        check_forward_ad=True,
        check_backward_ad=False,
        check_undefined_grad=False,
    )


def _double_backward(case: _Case) -> None:
    case.compare_numerically(torch.autograd.gradgradcheck)


def _vmapped(function: Callable[..., object], *args: object) -> object:
    """The result under vmap, or None if the op rightly refuses to stack its outputs."""
    try:
        return torch.vmap(function)(*args)
    except CannotStack:
        return None


def _vmap(case: _Case) -> None:
    if not case.first:
        return
    actual = _vmapped(case.flat, *_stack(case.first, case.second))
    if actual is not None:
        case.assert_close(actual, _stack(case.flat(*case.first), case.flat(*case.second)))


def _stack(first: _Tensors, second: _Tensors) -> list[torch.Tensor]:
    return [torch.stack(pair) for pair in zip(first, second, strict=True)]


def _grad(case: _Case) -> None:
    case.assert_close(torch.func.grad(case.loss)(case.point), case.gradient())


def _along(gradient: _Tensors, directions: _Tensors) -> torch.Tensor:
    pairs = zip(gradient, directions, strict=True)
    return torch.stack([(g.conj() * direction).real.sum() for g, direction in pairs]).sum()


def _jvp(case: _Case) -> None:
    slope = torch.func.jvp(case.loss, (case.point,), (case.directions,))[1]
    case.assert_close(slope.double(), _along(case.gradient(), case.directions))


def _hessian(case: _Case) -> None:
    actual = torch.func.jvp(torch.func.grad(case.loss), (case.point,), (case.directions,))[1]
    expected = torch.func.grad(lambda x: _along(torch.func.grad(case.loss)(x), case.directions))
    case.assert_close(actual, expected(case.point))


def _per_example_grad(case: _Case) -> None:
    points = _stack(case.point, [case.second[i] for i in case.wrt])
    actual = _vmapped(torch.func.grad(case.loss), points)
    if actual is not None:
        case.assert_close(actual, _stack(case.gradient(), case.gradient(case.second)))


def _functionalize(case: _Case) -> None:
    case.assert_close(torch.func.functionalize(case.flat)(*case.first), case.flat(*case.first))


def _same_as_eager(case: _Case, traced: Callable[..., _Tensors]) -> None:
    for inputs in (case.first, case.second):
        leaves = [x.clone().requires_grad_(i in case.wrt) for i, x in enumerate(inputs)]
        actual, expected = traced(*leaves), case.flat(*leaves)
        case.assert_close(actual, expected)
        if case.wrt:
            gradient = functools.partial(_gradient, [leaves[i] for i in case.wrt])
            case.assert_close(gradient(actual), gradient(expected))


def _gradient(leaves: _Tensors, outputs: _Tensors) -> _Tensors:
    outputs = [output for output in outputs if is_differentiable(output)]
    return torch.autograd.grad(outputs, leaves, _random_like(outputs))


def _compile(case: _Case) -> None:
    # Dynamo allows one code object only a few graphs, and there may be many ops to check.
    flat: Any = case.flat
    fresh = types.FunctionType(flat.__code__.replace(), globals(), closure=flat.__closure__)
    _same_as_eager(case, torch.compile(fresh, backend="aot_eager", fullgraph=True, dynamic=False))


def _export(case: _Case) -> None:
    class Module(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> _Tensors:
            return case.flat(*tensors)

    inputs = tuple(x.clone() for x in case.first)
    _same_as_eager(case, torch.export.export(Module(), inputs).module())


# Each check, and whether it needs a derivative.
_CHECKS: dict[str, tuple[Callable[[_Case], None], bool]] = {
    "repeat": (_repeat, False),
    "backward": (_backward, True),
    "forward AD": (_forward_ad, True),
    "double backward": (_second_order(_double_backward), True),
    "vmap": (_vmap, False),
    "grad": (_grad, True),
    "jvp": (_jvp, True),
    "hessian": (_second_order(_hessian), True),
    "vmap(grad)": (_per_example_grad, True),
    "functionalize": (_functionalize, False),
    "compile": (_compile, False),
    "export": (_export, False),
}
