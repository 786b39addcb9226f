"""`LogDensity`: its arguments, its results and its gradient."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import cloudpickle
import numpy as np
import pymc as pm
import torch
from numpy.typing import ArrayLike
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.op import Op
from torch.compiler import is_dynamo_compiling

from torchferry import _errors
from torchferry._api import tensor, to_numpy, to_torch
from torchferry._compat import wrappers
from torchferry._rules import dtypes
from torchferry.pymc import _nutpie
from torchferry.pymc._flat_model import FlatModel, Scope, Var
from torchferry.pymc._inference_data import inference_data
from torchferry.pytensor import mode
from torchferry.pytensor._core import checks
from torchferry.pytensor._function.batched import Batched

_Array: TypeAlias = torch.Tensor | ArrayLike


class LogDensity:
    """The joint log-density of a PyMC model, as a differentiable function of tensors.

    ``d(x, **data)`` takes points of the unconstrained space, and includes the Jacobian of the
    transforms. `x` has shape ``(..., d.size)`` and holds ``model.value_vars`` in order, each
    flattened. A point outside the support has density minus infinity and gradient zero.

    Parameters
    ----------
    model : pymc.Model
        Its free variables must be continuous, and keep the shapes that they have now.
    data : iterable of str
        Names of ``pm.Data`` variables that a call may replace. A value may have batch axes in
        front, which broadcast with those of `x`. One that is left out has its current value.
    device : torch.device or str, optional
        Where to compute. By default, torch's default device.
    compile : bool or "auto"
        As for `torchferry.pytensor.TorchLinker`.

    Attributes
    ----------
    size : int
        The length of one point.
    dtype : torch.dtype
        The dtype of the model's variables. Points are cast to it.
    device : torch.device
        The device of all results. Arguments are moved there.

    Examples
    --------
    >>> import pymc as pm, torch
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=pm.Data("seen", [0.0, 0.0]))
    >>> density = LogDensity(model, data=["seen"])
    >>> value, gradient = density.value_and_grad(torch.zeros(2, 1), seen=[[1.0, 2], [3, 4]])
    >>> gradient.tolist()
    [[3.0], [7.0]]
    """

    def __init__(
        self,
        model: pm.Model,
        *,
        data: Iterable[str] = (),
        device: torch.device | str | int | None = None,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        if not isinstance(model, pm.Model):
            raise TypeError(f"LogDensity: model is {_errors.a_type(model)}. Pass a pymc.Model.")
        self._link(model, Scope.of(model), data, device, compile)

    def _link(
        self,
        model: pm.Model,
        scope: Scope,
        data: Iterable[str],
        device: torch.device | str | int | None,
        compile: bool | Literal["auto"],
    ) -> None:
        linked = mode(False, device, compile)
        self._model, self._scope, self._compile = model, scope, compile
        variables = _data_variables(model, [data] if isinstance(data, str) else data)
        self._data = {name: dtypes.torch_dtype(v.type.dtype) for name, v in variables.items()}
        flat = FlatModel(model, scope, list(variables.values()))
        self._batched = link = functools.partial(_batched, flat.x, variables)
        with model:
            self._value = link([flat.log_density()], linked, outside=[-math.inf])
            if self._value.is_random:
                raise ValueError(
                    "LogDensity: the log-density draws random numbers, as with pm.Minibatch or "
                    "pm.Simulator. Use pm.Data, name it in data=, and pass each batch to the call."
                )
            self._needs_torch_gradient = flat.needs_torch_gradient
            both = None if flat.needs_torch_gradient else flat.log_density_and_gradient()
            named = flat.constrained()
            self._graphs = both, list(named.values())
            self._with_gradient = (
                None if both is None else link(both, linked, outside=[-math.inf, 0])
            )
            # It is often called just once, which would not repay compiling.
            self._constrained = link(list(named.values()), mode(False, device, compile and "auto"))
        self._names, self._value_names = list(named), [value.name for value in flat.values]
        self.size: int = len(flat.start)
        self.dtype: torch.dtype = dtypes.torch_dtype(flat.x.type.dtype)
        self.device: torch.device = self._value.device
        self._start = to_torch(flat.start, device=self.device)

    def __repr__(self) -> str:
        return f"LogDensity(size={self.size}, data={list(self._data)}, device='{self.device}')"

    def __reduce__(self) -> tuple[object, ...]:
        # A model holds closures, which plain pickle refuses.
        options = {"data": list(self._data), "device": self.device, "compile": self._compile}
        return _load, (cloudpickle.dumps(self._model), options, tuple(self._scope))

    def __call__(self, x: _Array, /, **data: _Array) -> torch.Tensor:
        """The log-density at each point. Gradients flow to `x`, `data` and wrapped modules."""
        points, given = self._points(x), self._given(data)
        if self._with_gradient is not None and self._needs_only_gradient_of(points, given):
            value: torch.Tensor = _SavedGradient.apply(points, self._with_gradient, given)  # type: ignore[no-untyped-call]
            return value
        return self._value(points, given)[0]

    def value_and_grad(self, x: _Array, /, **data: _Array) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-density at each point and its gradient there, from one pass."""
        if self._needs_torch_gradient:
            return self._value_and_torch_gradient(self._points(x), self._given(data))
        if self._with_gradient is None:
            raise NotImplementedError(
                "LogDensity: an Op of the model has no gradient. model.dlogp() names it."
            )
        value, gradient = self._with_gradient(self._points(x), self._given(data) if data else {})
        return value, gradient

    def _value_and_torch_gradient(
        self, x: torch.Tensor, data: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Each set of data in a batch gets its own gradient.
        x = x.expand(*self._value.batch_shape(x, data), self.size)
        value, pull_back, *_ = torch.func.vjp(lambda x: self._value(x, data)[0], x)
        (gradient,) = pull_back(torch.ones_like(value))
        at_value = value.unsqueeze(-1)
        return value, gradient.masked_fill(at_value.isneginf(), 0).masked_fill(
            at_value.isnan(), math.nan
        )

    def initial_point(self) -> torch.Tensor:
        """The model's initial point, as a new tensor of shape ``(size,)``."""
        return self._start.clone()

    def constrain(self, x: _Array, /, **data: _Array) -> dict[str, torch.Tensor]:
        """The free variables and deterministics at each point, by name, with batch axes first."""
        self._refuse_random_deterministics()
        values = self._constrained(self._points(x), self._given(data))
        return dict(zip(self._names, values, strict=True))

    def _refuse_random_deterministics(self) -> None:
        if self._constrained.is_random:
            raise ValueError(
                "LogDensity: a deterministic of the model draws random numbers, so it is no "
                "function of x. Define it after making the LogDensity."
            )

    def fallbacks(self) -> list[Op]:
        """The Ops of the density and its gradient that `torchferry.pytensor.fallbacks` lists."""
        ops = self._value.fallbacks()
        if self._with_gradient is not None:
            ops += [op for op in self._with_gradient.fallbacks() if op not in ops]
        return ops

    def to_nutpie(self, **data: _Array) -> Any:
        """The model in the form that ``nutpie.sample`` takes. Needs the ``nutpie`` extra.

        The draws hold the free variables and the deterministics, with their dims and coords. Each
        keyword replaces a ``pm.Data`` named in `data`, and has no batch axes. Unless `compile` is
        False, the code is compiled now.

        Examples
        --------
        >>> import nutpie, pymc as pm
        >>> from torchferry.pymc import LogDensity
        >>> with pm.Model(coords={"side": ["left", "right"]}) as model:
        ...     _ = pm.Normal("mu", dims="side")
        >>> sampled = LogDensity(model, compile=False).to_nutpie()
        >>> trace = nutpie.sample(sampled, draws=10, tune=20, chains=2, progress_bar=False)
        >>> trace.posterior["mu"].sel(side="left").shape
        (2, 10)
        """
        _nutpie.require()
        self._refuse_random_deterministics()
        given = {name: x.detach().clone() for name, x in self._given(data).items()}
        if batch := self._value.batch_shape(self._start, given):
            raise ValueError(
                f"LogDensity: to_nutpie got a batch of data, of shape {batch}. Pass one data set."
            )
        both, named = self._graphs
        # Sampling always repays compiling, and needs no autograd.
        linked = mode(True, self.device, bool(self._compile))

        def with_torch_gradient(x: np.ndarray) -> list[np.ndarray]:
            return list(to_numpy(self.value_and_grad(x, **given)))

        def maker(outputs: list[Var], outside: Sequence[float] = ()) -> _nutpie.Maker:
            with self._model:
                return functools.partial(self._batched(outputs, linked, outside).on_arrays, given)

        gradient = (lambda: with_torch_gradient) if both is None else maker(both, [-math.inf, 0])
        start = to_numpy(self._start)
        return _nutpie.compiled_model(self._model, start, gradient, self._names, maker(named))

    def to_inference_data(self, draws: _Array) -> Any:
        """Draws of shape ``(chain, draw, size)`` in the form that ``pm.sample`` returns."""
        points = self._points(draws, "draws")
        if points.ndim != 3:
            raise ValueError(
                f"LogDensity: draws has shape {tuple(points.shape)}, not (chain, draw, "
                f"{self.size}). For one chain, pass draws[None]."
            )
        with torch.no_grad():
            return inference_data(self._model, to_numpy(self.constrain(points)))

    def _points(self, x: _Array, name: str = "x") -> torch.Tensor:
        x = self._tensor(name, x, self.dtype)
        if x.ndim == 0 or x.shape[-1] != self.size:
            raise ValueError(
                f"LogDensity: {name} has shape {tuple(x.shape)}, and its last axis must have "
                f"length {self.size}, to hold {self._value_names}."
            )
        return x

    def _given(self, data: Mapping[str, _Array]) -> dict[str, torch.Tensor]:
        given = {}
        for name, value in data.items():
            if name not in self._data:
                raise TypeError(
                    f"LogDensity: got {name}=, but a call may replace only {list(self._data)}. "
                    "Name it in LogDensity(model, data=...)."
                )
            given[name] = self._tensor(name, value, self._data[name])
        return given

    def _tensor(self, name: str, value: _Array, dtype: torch.dtype) -> torch.Tensor:
        if type(value) is torch.Tensor and value.dtype is dtype and value.device == self.device:
            return value
        try:
            return _converted(value, dtype, self.device)
        except (TypeError, ValueError, OverflowError) as error:
            error.add_note(f"LogDensity was converting {name} to {dtype}, the model's dtype.")
            raise

    def _needs_only_gradient_of(self, x: torch.Tensor, data: Mapping[str, torch.Tensor]) -> bool:
        """Whether plain autograd records this call, and follows nothing else into it."""
        return (
            not is_dynamo_compiling()
            and x.requires_grad
            and torch.is_grad_enabled()
            and wrappers.forward_ad_level() < 0
            and self._value.follows_only_points(data)
        )


def _batched(
    x: Var,
    data: Mapping[str, Var],
    outputs: Sequence[Var],
    linked: Mode,
    outside: Sequence[float] = (),
) -> Batched:
    # PyMC's version turns each failed check of a parameter into minus infinity.
    function = pm.pytensorf.compile([x], list(outputs), mode=linked, on_unused_input="ignore")
    return Batched("LogDensity", function, data, outside)


def _converted(value: _Array, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    found: torch.Tensor
    if isinstance(value, (np.ndarray, torch.Tensor)):
        found = to_torch(value)
    else:
        found = tensor(value, dtype=torch.float64, device="cpu")
    if found.is_floating_point() and not dtype.is_floating_point:
        advice = "a value is no whole number. Create the pm.Data from floats."
        checks.require(found == found.round(), lambda: ValueError(f"LogDensity: {advice}"))
    return to_torch(found, dtype=dtype, device=device)


def _data_variables(model: pm.Model, names: Iterable[str]) -> dict[str, Var]:
    known = {v.name: v for v in model.data_vars if isinstance(v, SharedVariable)}
    variables: dict[str, Var] = {}
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"LogDensity: data holds {_errors.a_type(name)}. Pass names.")
        if name not in known:
            raise ValueError(f"LogDensity: data has {name!r}. The model's pm.Data: {list(known)}.")
        variables[name] = known[name]
    return variables


def _load(pickled: bytes, options: dict[str, Any], scope: tuple[Any, ...] = ()) -> LogDensity:
    """A density from its pickle. One of format 2 has no `scope`, and covers the whole model."""
    model, density = cloudpickle.loads(pickled), LogDensity.__new__(LogDensity)
    density._link(model, Scope(*scope) if scope else Scope.of(model), **options)
    return density


class _SavedGradient(torch.autograd.Function):
    """Computes the gradient with the value, so that the backward pass only scales it."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, both: Batched, data: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        value, gradient = both(x, data)
        ctx.save_for_backward(x, gradient)
        ctx.both, ctx.data, ctx.state = both, data, both.state()
        return value

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        x, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            # For a second derivative.
            saved, gradient = gradient, ctx.both(x, ctx.data, ctx.state)[1]
            # Half the digits, since compiled code may have taken over and sums in another order.
            rtol = torch.finfo(saved.dtype).eps ** 0.5
            if not torch.allclose(gradient, saved, rtol, rtol, equal_nan=True):
                raise RuntimeError(
                    "LogDensity: data or a wrapped module was changed in place after the density "
                    "was computed. Take the gradient before changing it."
                )
        return cotangent.unsqueeze(-1) * gradient, None, None
