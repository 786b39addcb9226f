"""The private torch names behind numpy_op still behave as it expects."""

import threading

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from torchferry._compat import autograd, captures, dispatcher, levels, wrappers

X = torch.tensor([1.0, 2.0])


def observe(transform, question):
    """The answer to `question`, asked inside the transformed function."""
    answers = []

    def f(x):
        answers.append(question(x))
        return x.sum()

    transform(f)(X.clone())
    return answers[0]


def forward(f):
    return lambda x: jvp(f, (x,), (x,))


def profiled(f):
    def run(x):
        with torch.autograd.profiler.profile():
            f(x)

    return run


def symbolic(f):
    return make_fx(f, tracing_mode="symbolic")


@pytest.mark.parametrize(
    ("transform", "needed", "recording", "faking"),
    [
        (lambda f: f, False, False, False),
        (grad, True, False, False),
        (profiled, True, False, False),
        (make_fx, True, True, False),
        (lambda f: make_fx(f, pre_dispatch=True), True, True, False),
        (symbolic, True, True, True),
    ],
)
def test_state_of_the_dispatcher(transform, needed, recording, faking):
    assert observe(transform, lambda x: dispatcher.is_needed([X])) == needed
    assert observe(transform, lambda x: dispatcher.may_be_recording_graph()) == recording
    assert observe(transform, lambda x: dispatcher.is_faking()) == faking


@pytest.mark.parametrize("transform", [grad, vmap, functionalize])
def test_escaped_wrappers_need_the_dispatcher(transform):
    assert dispatcher.is_needed([observe(transform, lambda x: x)])


def test_dead_wrappers_come_off():
    assert levels.without_dead_wrappers(observe(grad, lambda x: x)).data_ptr()


@pytest.mark.parametrize(
    ("transform", "name", "unwrap", "wrap"),
    [
        (grad, "Grad", levels.unwrap, levels.wrap_for_autodiff),
        (forward, "Jvp", levels.unwrap, levels.wrap_for_autodiff),
        (vmap, "Vmap", lambda x, n: levels.unwrap_batch(x, n)[0], levels.wrap_batch),
        (
            functionalize,
            "Functionalize",
            levels.unwrap,
            levels.wrap_for_functionalize,
        ),
    ],
)
def test_levels_of_transforms(transform, name, unwrap, wrap):
    def question(x):
        innermost = levels.innermost_transform()
        level = innermost.level()
        inner = unwrap(x, level)
        assert wrappers.level(x) == wrappers.level(wrap(inner, level)) == level
        with innermost.lower():
            return innermost.key().name, inner.detach().numpy().tolist()

    assert observe(transform, question) == (name, [1, 2])


def test_legacy_batches():
    seen = []

    def hook(gradient):
        level = levels.legacy_vmap_level()
        batch, _ = levels.unwrap_legacy_batch(gradient, level)
        seen.append((wrappers.is_legacy_batch(gradient), batch.shape))
        return levels.wrap_legacy_batch(2 * batch, level)

    x = X.clone().requires_grad_()
    y = x.clone()
    y.register_hook(hook)
    (result,) = torch.autograd.grad(y, x, torch.ones(3, 2), is_grads_batched=True)
    assert (seen, result.tolist()) == ([(True, (3, 2))], [[2, 2]] * 3)


def test_forward_mode_flags():
    assert not (wrappers.forward_ad_level() >= 0)
    with forward_ad.dual_level(), autograd.forward_grad_mode(False):
        assert wrappers.forward_ad_level() >= 0
        assert not autograd.is_forward_grad_enabled()
    assert autograd.is_forward_grad_enabled()


def test_functions_apply_and_know_what_backward_wants():
    def backward(ctx, gradient):
        return gradient * autograd.backward_will_reach(ctx.next_functions[1][0]), gradient

    probe = autograd.single_level_function(
        "Probe", forward=lambda ctx, a, b: a.clone(), backward=backward
    )
    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    assert torch.autograd.grad(probe.apply(a, b), [a])[0] == 0
    assert torch.autograd.grad(probe.apply(a, b), [a, b])[0] == 1
    assert grad(lambda x: autograd.apply_at_one_level(probe, x, x))(torch.ones(())) == 2


def test_redispatch_and_effects():
    calls = []
    library = torch.library.Library("torchferry_test", "FRAGMENT")
    library.define("effect(Tensor x) -> ()")
    overload = torch.ops.torchferry_test.effect.default
    library.impl("effect", lambda x: calls.append((x + 1).requires_grad), "CPU")
    library.impl("effect", lambda x: None, "Meta")
    library.impl(
        "effect",
        lambda keyset, x: dispatcher.redispatch_below_autograd(overload, keyset, x),
        "Autograd",
        with_keyset=True,
    )
    dispatcher.register_ordered_effect(overload)
    overload(X.clone().requires_grad_())
    torch.compile(lambda x: overload(x) or x + 1, backend="aot_eager", fullgraph=True)(X)
    assert calls == [False, False]


def test_library_ctx_and_sizes():
    with dispatcher.serving_library_ctx("ours", threading.Lock()):
        assert torch.library.get_ctx() == "ours"
    with pytest.raises(ValueError, match="unequal"):
        observe(symbolic, lambda x: dispatcher.require_equal_sizes(x.shape[0], 3, "unequal"))


def test_dynamo_runs_constant_functions_and_hands_over_real_objects():
    target = []

    @torch.compiler.assume_constant_result
    def ask(name):
        return dispatcher.is_inside_torch_compile() and captures.take([name])[0]() is target

    def f(x):
        return x + ask(captures.capture(target))

    assert torch.compile(f, backend="eager", fullgraph=True)(X).tolist() == [2, 3]
    assert not dispatcher.is_inside_torch_compile()


def test_hidden_functions_hide_what_they_call():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    def hidden(x):
        return inner(x)

    def caller(x):
        return hidden(x)

    dispatcher.hide_from_dynamo(hidden)
    # On Windows, `disable` alone lets `caller` compile: torch 2.13 looks for a path with slashes.
    torch._dynamo.eval_frame.skip_code(caller.__code__)
    skipped = torch.compiler.disable(caller, recursive=False)
    assert torch.compile(lambda x: skipped(x), backend="eager")(X).tolist() == [1, 2]
