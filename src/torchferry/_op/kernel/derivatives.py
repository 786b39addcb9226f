"""The derivatives that are computed on arrays: NumPy rules and finite differences."""

import functools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from torchferry._finite_differences import derivatives as finite_differences
from torchferry._op.calls import rules
from torchferry._op.calls.call import Call
from torchferry._op.calls.plan import Plan
from torchferry._op.calls.signature import Shape
from torchferry._op.kernel import function, states
from torchferry._op.kernel.function import Array
from torchferry._rules import sizes

_Order = finite_differences.Partial | finite_differences.Direction


class DerivativeKernel:
    """Computes one derivative call, for arrays with the leading dimensions `loop`."""

    def __init__(self, call: Call, plan: Plan, loop: Shape) -> None:
        self._call = call
        self._plain = call.of_function()
        self._definition = call.definition
        self._loop = loop
        # The core shapes of the function's outputs.
        self._cores = [plan.inputs[i] for i in call.rule.saved] if call.rule else plan.outputs
        self._problems: list[str] = []

    def compute(self, arrays: Sequence[Array]) -> list[Array]:
        call = self._call
        if not call.is_differenced:
            return self._rule(arrays, moved=False)
        count = call.count_operands(len(arrays))
        tangents = iter(arrays[count:])
        directions = [{index: next(tangents) for index in moves} for moves in call.along]
        subject = functools.partial(self._rule, moved=True) if call.rule else self._function
        return self._differentiate(subject, arrays[:count], [*directions, *call.wrt])

    def warn_of_problems(self) -> None:
        """One warning for the call, however many of its slices were inaccurate."""
        if self._problems and self._definition.on_inaccurate == "warn":
            warnings.warn(self._problems[0], RuntimeWarning, stacklevel=2)

    def _function(self, arrays: Sequence[Array]) -> list[Array]:
        return function.evaluate(self._plain, self._loop, self._cores, arrays)[0]

    def _differentiate(
        self, subject: finite_differences.Function, arrays: Sequence[Array], steps: Sequence[_Order]
    ) -> list[Array]:
        definition = self._definition
        try:
            found = finite_differences.differentiate(
                subject,
                arrays,
                steps,
                len(self._loop),
                step=definition.step,
                noise=definition.noise,
                fits_in_memory=sizes.fits_in_memory,
            )
        except MemoryError as error:
            raise MemoryError(f"{definition.name}: {error}") from None
        if found.problem:
            self._problems.append(f"{definition.name}: {found.problem}")
            if definition.on_inaccurate == "raise":
                raise RuntimeError(self._problems[-1])
        return found.values

    def _rule(self, arrays: Sequence[Array], moved: bool) -> list[Array]:
        """Apply the NumPy rule. If the inputs have been `moved`, the saved outputs are stale."""
        rule = self._call.rule
        assert rule
        inputs, outputs = arrays[: rule.inputs], arrays[rule.saved.start : rule.saved.stop]
        state = None
        if moved:
            outputs, state = function.evaluate(self._plain, self._loop, self._cores, inputs)
        elif self._definition.state:
            run = functools.partial(function.evaluate, self._plain, self._loop, self._cores, inputs)
            state = states.find(self._plain, inputs, lambda: run()[1])
        vectors = arrays[rule.saved.stop :]
        if rule.mode == "vjp":
            return self._vjp(inputs, outputs, state, vectors, rule.of)
        return self._jvp(inputs, outputs, state, dict(zip(rule.of, vectors, strict=True)))

    def _run(
        self, inputs: Sequence[Array], outputs: Sequence[Array], state: object, vectors: object
    ) -> object:
        call, definition = self._call, self._definition
        assert call.rule
        bound = rules.bind(call, call.rule.mode)
        if definition.state:
            if "state" in getattr(bound, "keywords", ()):
                raise TypeError(
                    f"{definition.name}: with state=True the rules get the function's state as "
                    "state=, so the op cannot take a keyword of that name. Rename it."
                )
            bound = functools.partial(bound, state=state)
        try:
            return bound(call.arguments(self._prepared(inputs)), self._as_result(outputs), vectors)
        except Exception as error:
            function.add_context(definition, error)
            raise

    def _prepared(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return function.prepared(self._definition, self._loop, inputs)

    def _as_result(self, outputs: Sequence[Array]) -> object:
        return self._call.result(function.prepared(self._definition, (), outputs))

    def _vjp(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        state: object,
        grads: Sequence[Array],
        wanted: Sequence[int],
    ) -> list[Array]:
        returned = self._run(inputs, outputs, state, self._as_result(grads))
        found = rules.gradients_in(self._call, len(inputs), returned)
        results = []
        for index in wanted:
            like = inputs[index]
            if found[index] is None:
                grad = self._differenced_gradient(inputs, index, grads)
            else:
                grad = function.as_array(found[index], self._definition.name, "gradient", index)
                if grad.shape != like.shape:
                    grad = self._summed(grad, index, self._prepared(inputs)[index].shape)
            results.append(_of_kind(grad.reshape(like.shape), like))
        return results

    def _summed(self, grad: Array, index: int, shape: Shape) -> Array:
        rules.check_shape(self._call, "vjp", index, grad.shape, shape)
        extra = grad.ndim - len(shape)
        axes = [*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1)]
        total: Array = np.asarray(grad.sum(tuple(axes)))
        return total

    def _differenced_gradient(
        self, inputs: Sequence[Array], index: int, grads: Sequence[Array]
    ) -> Array:
        self._require_differences(index)
        like, start = inputs[index], len(self._loop)
        total = np.zeros(like.shape)
        for imaginary in (False, True) if like.dtype.kind == "c" else (False,):
            jacobians = self._differentiate(self._function, inputs, [(index, imaginary)])
            for grad, jacobian in zip(grads, jacobians, strict=True):
                aligned = grad.conj().reshape(grad.shape + (1,) * (like.ndim - start))
                term = (aligned * jacobian).real.sum(tuple(range(start, grad.ndim)))
                total = total + (1j * term if imaginary else term)
        return np.asarray(total)

    def _jvp(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        state: object,
        tangents: Mapping[int, Array],
    ) -> list[Array]:
        def run(given: Mapping[int, Array]) -> list[Array] | None:
            filled = [given[i] if i in given else np.zeros_like(x) for i, x in enumerate(inputs)]
            vectors = self._call.arguments(self._prepared(filled))
            return self._tangents_in(self._run(inputs, outputs, state, vectors), outputs)

        def is_used(index: int) -> bool:
            key = self._call.args, index
            known = self._definition.tangents_used
            if len(inputs) == 1 or key in known or not tangents[index].any():
                return True
            # Even a derivative of zero, written as 0 * tangent, passes NaN on.
            images = totals if len(tangents) == 1 else run({index: tangents[index]})
            try:
                if not any(image.any() for image in images or ()):
                    with np.errstate(all="ignore"):
                        images = run({index: np.full_like(tangents[index], np.nan)})
                    if not any(image.any() for image in images or ()):
                        return False
            except ValueError:  # SciPy's answer to NaN, which it must have read
                pass
            known.add(key)
            return True

        totals = run(tangents)
        unused = {i: tangent for i, tangent in tangents.items() if not (totals and is_used(i))}
        if not unused:
            return totals or []
        self._require_differences(next(iter(unused)))
        rest = self._differentiate(self._function, inputs, [unused])
        return [np.asarray(a + b) for a, b in zip(totals, rest, strict=True)] if totals else rest

    def _tangents_in(self, returned: object, outputs: Sequence[Array]) -> list[Array] | None:
        """The tangents that the jvp rule returned, or None if it left one out."""
        results = []
        for index, value in enumerate(rules.tangents_in(self._call, len(outputs), returned)):
            like = outputs[index]
            if like.dtype.kind not in "fc":
                value = 0.0
            elif value is None:
                return None
            tangent = function.as_array(value, self._definition.name, "tangent", index)
            rules.check_shape(self._call, "jvp", index, tangent.shape, like.shape)
            # A copy, since the rule may run again and return the same buffer.
            results.append(_of_kind(np.broadcast_to(tangent, like.shape), like).copy())
        return results

    def _require_differences(self, index: int) -> None:
        if not self._definition.finite_differences:
            assert self._call.rule
            raise rules.missing_derivative(self._plain, index, self._call.rule.mode)


def _of_kind(vector: Array, like: Array) -> Array:
    return vector if like.dtype.kind == "c" else vector.real
