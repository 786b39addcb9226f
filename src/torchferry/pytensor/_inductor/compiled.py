"""Compiling steps with Inductor, for one layout of their inputs."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch

from torchferry._compat import inductor as compat_inductor
from torchferry.pytensor._core import checks, forms, tracing
from torchferry.pytensor._core.steps import Routine, run_steps
from torchferry.pytensor._core.types import Value
from torchferry.pytensor._inductor import folding
from torchferry.pytensor._inductor.decompositions import decompositions
from torchferry.pytensor._inductor.layouts import Arranged
from torchferry.pytensor._inductor.merging import merge_duplicates

Traced = Callable[..., Sequence[torch.Tensor]]

# Threads wait for each other after every loop, which on a busy machine takes milliseconds. So they
# are used only if some result has this many elements. This does not limit the threads of BLAS.
_PARALLEL_SIZE = 2**18


class Compiled:
    """Steps as native code. The caller guards the layout of the inputs.

    `values` and `expected` are the inputs and outputs of an eager run, which the code must repeat.
    """

    def __init__(
        self,
        routine: Routine,
        values: Sequence[Value],
        expected: Sequence[Value],
        device: torch.device,
    ) -> None:
        constants = routine.constants
        inputs = dict(zip(routine.inputs, values, strict=True))
        outputs = dict(zip(routine.outputs, expected, strict=True))
        known = {**constants, **inputs}
        fed = _tensor_slots(inputs)
        # Data goes in as arguments, so that it is neither hashed nor copied into the code.
        bound = [slot for slot in _tensor_slots(constants) if constants[slot].numel() != 1]
        produced = _tensor_slots(outputs)

        def traced(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            slots = {**known, **dict(zip(fed + bound, tensors, strict=False))}
            with tracing.active(), checks.deferred() as pending:
                run_steps(routine.steps, slots)
            results = [forms.copy_of(slots[slot]) for slot in produced]
            self.has_checks = bool(pending)
            if pending:
                results.append(functools.reduce(torch.logical_and, [c.holds for c in pending]))
            return tuple(results)

        data = [constants[slot] for slot in bound]
        if not fed and not bound:
            # Inductor finds its tracing state through an input.
            data = [torch.zeros((), device=device)]
        self.code, self.bound = _compile(traced, [inputs[slot] for slot in fed], data)
        self.tensor_count = len(produced)
        self.output_bytes: int = sum(outputs[slot].nbytes for slot in produced)
        self._fed = [i for i, slot in enumerate(inputs) if slot in fed]
        self._produced = [i for i, slot in enumerate(outputs) if slot in produced]
        # Host results follow from the guarded layout alone.
        self._template = [None if slot in produced else outputs[slot] for slot in outputs]
        verify(self(list(inputs.values())), list(outputs.values()))

    def __call__(self, values: Sequence[Value]) -> list[Value] | None:
        """The outputs, or None if a check on values failed."""
        tensors = self.code([values[i] for i in self._fed] + self.bound)
        if self.has_checks and not tensors[-1]:
            return None
        results = self._template.copy()
        for i, tensor in zip(self._produced, tensors, strict=False):
            results[i] = tensor
        return results


def _tensor_slots(values: Mapping[int, Value]) -> list[int]:
    return [slot for slot, value in values.items() if isinstance(value, torch.Tensor)]


def _compile(
    fn: Traced, examples: list[torch.Tensor], constants: list[torch.Tensor]
) -> tuple[compat_inductor.Code, list[torch.Tensor]]:
    """Code for ``fn(*examples, *constants)``, and the constants that it takes in their place."""
    on_cpu = all(x.device.type == "cpu" for x in examples + constants)

    def trace(fn: Traced, inputs: list[torch.Tensor]) -> torch.fx.GraphModule:
        # New objects, since one tensor given twice would be traced as one input.
        module = compat_inductor.trace_without_data(
            fn, [x.detach() for x in inputs], decompositions()
        )
        module.graph.eliminate_dead_code()
        module.recompile()
        return module

    with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        # The compiler's own deprecations are nothing that our caller can act on.
        warnings.simplefilter("ignore")
        module = trace(fn, examples + constants)
        folding.inline_numbers(module)
        merge_duplicates(module)
        known = folding.Constants(module, constants)
        folding.fold_constants(module, known)
        folding.drop_known_bounds_checks(module, known)
        module.graph.eliminate_dead_code()
        module.recompile()
        run: Traced = module
        folded = list(known.inputs.values())
        if on_cpu:
            arranged = Arranged(module, folded)
            run, folded = (lambda *inputs: arranged.run(*inputs)), arranged.constants
        # Inductor needs the metadata that tracing leaves on each node, and new nodes have none.
        module = trace(run, examples + folded)
        return compat_inductor.inductor_compile(module, _options(module)), folded


def _options(graph: torch.fx.GraphModule) -> dict[str, object]:
    values = [
        node.meta.get("val")
        for node in graph.graph.nodes
        if node.op == "call_function" and not getattr(node.target, "is_view", False)
    ]
    largest = max((value.numel() for value in values if isinstance(value, torch.Tensor)), default=0)
    parallel = largest >= _PARALLEL_SIZE and torch.get_num_threads() > 1
    return {
        # A pool of compile workers does not survive the fork that starts a PyMC chain.
        "compile_threads": 1,
        # OpenMP's pool does not either, so the code reads the number of threads on each call.
        "cpp.dynamic_threads": parallel,
        "cpp.threads": -1 if parallel else 1,
        # Models have short axes, on which masked vector loads are slower than a scalar loop.
        "cpp.enable_loop_tail_vec": False,
        "size_asserts": False,
        "alignment_asserts": False,
        # Inductor's patterns are for neural networks, and take seconds to load.
        "pattern_matcher": False,
    }


def verify(results: Sequence[Value] | None, expected: Sequence[Value]) -> None:
    """Raise unless the results of compiled code are close to those of an eager run."""
    if results is None:
        raise RuntimeError("compiled code failed a check that eager code passed.")
    for result, reference in zip(results, expected, strict=True):
        if not isinstance(reference, torch.Tensor):
            continue
        rtol = atol = 0.0
        if reference.is_floating_point() and reference.numel():
            # Loose, since sums are taken in another order. This looks for gross faults.
            rtol = torch.finfo(reference.dtype).eps ** 0.25
            atol = rtol * max(1.0, reference.nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(result, reference, rtol=rtol, atol=atol, equal_nan=True)
