"""The graphs of a PyMC model as functions of one flat, unconstrained vector."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, applys_between
from pytensor.scalar.basic import Cast

from torchferry.pytensor._graph import own_gradients

Var: TypeAlias = Variable[Any, Any]


class Scope(NamedTuple):
    """The part of a model that a density covers. The model may gain variables later."""

    # The initial value of each free variable, by its name.
    starts: dict[str, np.ndarray]
    # The names of the observed variables and the potentials, and those of the deterministics.
    terms: list[str]
    deterministics: list[str]

    @classmethod
    def of(cls, model: pm.Model) -> Self:
        """All that `model` has now."""
        _require_continuous(model)
        point = model.initial_point(random_seed=0)
        return cls(
            {rv.name: point[model.rvs_to_values[rv].name] for rv in model.free_RVs},
            [variable.name for variable in model.observed_RVs + model.potentials],
            [variable.name for variable in model.deterministics],
        )


class FlatModel:
    """`x` holds the value variables of `scope`, in order. `data` are those a call may replace."""

    def __init__(self, model: pm.Model, scope: Scope, data: Sequence[Var]) -> None:
        free, terms, deterministics = ([model.named_vars[n] for n in names] for names in scope)
        self.values = [model.rvs_to_values[rv] for rv in free]
        starts = list(scope.starts.values())
        dtype = np.result_type(*[value.type.dtype for value in self.values])
        self.start = np.concatenate([start.ravel() for start in starts], dtype=dtype)
        self.x = pt.tensor("x", shape=self.start.shape, dtype=dtype.name)
        self._model, self._named = model, free + deterministics
        self._parts: dict[Var, Var] = {}
        offset = 0
        for value, start in zip(self.values, starts, strict=True):
            part = self.x[offset : offset + start.size].reshape(start.shape)
            self._parts[value] = _in_type_of(value, part)
            offset += start.size
        self._logp = model.logp(free + terms)
        used = set(ancestors([self._logp]))
        self._given = [self.x, *(_as_tensor(variable) for variable in data if variable in used)]
        ops = [node.op for node in applys_between([], [self._logp])]
        self.needs_torch_gradient = any(map(own_gradients.has_wrong_symbolic_gradient, ops))
        # Those rewrites keep a gradient finite, but would remove `zero_grad` and the like.
        if not any(map(own_gradients.has_own_gradient, ops)):
            self._logp = rewrite_pregrad(self._logp)

    def log_density(self) -> Var:
        """The log-density, which is minus infinity wherever the model is not defined."""
        (logp,) = self._on_x([_with_nan_cast_to_least(self._logp, self._given[1:])])
        # A NaN that the caller passed is not hidden, nor is it by a comparison or a cast.
        passed_nan = pt.any([pt.isnan(variable).any() for variable in self._given])
        undefined = pt.switch(passed_nan, *np.array([np.nan, -np.inf], logp.type.dtype))
        result: Var = pt.switch(pt.isneginf(logp) | pt.isnan(logp), undefined, logp)
        return result

    def log_density_and_gradient(self) -> list[Var] | None:
        """Both, with a zero gradient outside the support. None if an Op has no gradient."""
        try:
            parts: Any = grad(self._logp, list(self._parts), disconnected_inputs="ignore")
        except own_gradients.NO_GRADIENT:
            return None
        (gradient,) = self._on_x([pt.concatenate([pt.flatten(_as_tensor(part)) for part in parts])])
        logp = self.log_density()
        gradient = pt.switch(pt.isnan(logp), logp, gradient)
        return [logp, pt.switch(pt.isneginf(logp), 0, gradient).astype(self.x.dtype)]

    def constrained(self) -> dict[str, Var]:
        """The free variables and the deterministics, by name."""
        named = self._named
        values = self._on_x(list(map(_as_tensor, self._model.replace_rvs_by_values(named))))
        return {variable.name: value for variable, value in zip(named, values, strict=True)}

    def _on_x(self, outputs: list[Var]) -> list[Var]:
        return list(graph_replace(outputs, self._parts, strict=False))


def _with_nan_cast_to_least(logp: Var, data: Sequence[Var]) -> Var:
    """`logp`, in which a NaN in `data` becomes the least integer, as it does on x86.

    No distribution takes that for an observation. Arm casts a NaN to 0, which most of them do.
    """
    casts: dict[Var, Var] = {}
    for node in applys_between([], [logp]) if data else ():
        if isinstance(getattr(node.op, "scalar_op", None), Cast):
            (source,), (cast,) = node.inputs, node.outputs
            kinds = np.dtype(source.type.dtype).kind + np.dtype(cast.type.dtype).kind
            if kinds == "fi" and not set(data).isdisjoint(ancestors([source])):
                least = np.array(np.iinfo(cast.type.dtype).min, cast.type.dtype)
                values = _as_tensor(source)
                casts[cast] = pt.switch(pt.isnan(values), least, pt.cast(values, least.dtype.name))
    replaced: Var = graph_replace(logp, casts, strict=False) if casts else logp
    return replaced


def _require_continuous(model: pm.Model) -> None:
    if not model.free_RVs:
        raise ValueError("LogDensity: the model has no free variables. Give it at least one.")
    discrete = [model.values_to_rvs[value].name for value in model.discrete_value_vars]
    if discrete:
        raise ValueError(
            f"LogDensity: the free variables {discrete} are discrete, and x holds real numbers. "
            "Marginalize them, or fix them with pm.observe or pm.do."
        )


def _as_tensor(variable: Var) -> Var:
    """`variable` without the names that pymc.dims gives to axes."""
    return getattr(variable, "values", variable)


def _in_type_of(value: Var, part: Var) -> Var:
    converted: Var = value.type.filter_variable(pt.cast(part, value.type.dtype))
    return converted
