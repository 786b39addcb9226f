"""Every transform of every op against the same transform of its twin, at two inputs."""

import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.modules import Calls
from tests.op.subjects import SUBJECTS, sample
from tests.platforms import needs_compiler

pytestmark = [
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

DIRECTION = sample(9)


def loss(f):
    return lambda x: f(x).sin().sum()


def backward(f, order=1):
    def run(x):
        x = x.clone().requires_grad_()
        y = f(x)
        for _ in range(order):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=order > 1)
        return y

    return run


def dual(f):
    def run(x):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, DIRECTION))))

    return run


def over_batch(f):
    return lambda x: f(torch.stack([x, x.T, x / 2]))


def along(f):
    return lambda x: jvp(f, (x,), (DIRECTION,))[1]


def with_mutation(f):
    def run(x):
        y = x.clone()
        y[0].mul_(0.5)
        return f(y)

    return run


def inside(context, f):
    def run(x):
        with context():
            return f(x.clone())

    return run


def compiled(f, backend="aot_eager", **options):
    return torch.compile(lambda x: f(x), backend=backend, fullgraph=True, **options)


def exported(f, strict=False):
    return torch.export.export(Calls(f), (sample(8),), strict=strict)


def reloaded(f):
    file = io.BytesIO()
    torch.export.save(exported(f), file)
    file.seek(0)
    return torch.export.load(file).module()


TRANSFORMS = {
    "a call": lambda f: f,
    "`backward`": backward,
    "double `backward`": lambda f: backward(f, 2),
    "third-order `backward`": lambda f: backward(f, 3),
    "`is_grads_batched`": lambda f: (
        lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)
    ),
    "forward AD": dual,
    "forward AD over `backward`": lambda f: dual(backward(f)),
    "`backward` over forward AD": lambda f: backward(lambda x: dual(f)(x)[1]),
    "`grad`": lambda f: grad(loss(f)),
    "`vjp`": lambda f: lambda x: vjp(f, x)[1](f(x)),
    "`jvp`": along,
    "`jacrev`": jacrev,
    "`jacfwd`": jacfwd,
    "`hessian`": lambda f: hessian(loss(f)),
    "`jacfwd(jacfwd)`": lambda f: jacfwd(jacfwd(f)),
    "`jacrev(jacfwd)`": lambda f: jacrev(jacfwd(loss(f))),
    "`jacrev(jacrev)`": lambda f: jacrev(jacrev(loss(f))),
    "`jvp(grad(jvp))`": lambda f: along(grad(along(loss(f)))),
    "`vmap`": lambda f: over_batch(vmap(f, in_dims=2, out_dims=1)),
    "`vmap(vmap)`": lambda f: over_batch(vmap(over_batch(vmap(f)))),
    "`vmap(grad)`": lambda f: over_batch(vmap(grad(loss(f)))),
    "`grad(vmap)`": lambda f: grad(loss(over_batch(vmap(f)))),
    "`jvp(vmap)`": lambda f: along(over_batch(vmap(f))),
    "`backward` over `vmap`": lambda f: backward(over_batch(vmap(f))),
    "`functionalize`": lambda f: functionalize(with_mutation(f)),
    "`functionalize(grad)`": lambda f: functionalize(grad(loss(f))),
    "`grad(functionalize)`": lambda f: grad(functionalize(loss(f))),
    "`vmap(functionalize)`": lambda f: over_batch(vmap(functionalize(f))),
    "autocast": lambda f: inside(lambda: torch.autocast("cpu"), backward(f)),
    "`inference_mode`": lambda f: inside(torch.inference_mode, over_batch(vmap(f))),
    "`checkpoint`": lambda f: backward(lambda x: checkpoint(f, x, use_reentrant=False)),
}
# These are compared with the twin run eagerly, since compiling that too would only take time.
TRACERS = {
    "`make_fx`, symbolic": (lambda f: make_fx(f, tracing_mode="symbolic")(sample(8)), "a call"),
    "`make_fx(grad)`": (lambda f: make_fx(grad(loss(f)))(sample(8)), "`grad`"),
    "`jit.trace`": (lambda f: torch.jit.trace(f, sample(8)), "a call"),
    "`compile`, then `backward`": (lambda f: backward(compiled(f)), "`backward`"),
    "`compile(vmap(grad))`": (
        lambda f: compiled(TRANSFORMS["`vmap(grad)`"](f)),
        "`vmap(grad)`",
    ),
    "`compile(jvp)`": (lambda f: compiled(along(f)), "`jvp`"),
    "`compile(checkpoint)`": (
        lambda f: backward(compiled(lambda x: checkpoint(f, x, use_reentrant=False))),
        "`backward`",
    ),
    "Inductor, dynamic shapes": (
        lambda f: backward(compiled(f, "inductor", dynamic=True)),
        "`backward`",
    ),
    "`export`, strict": (lambda f: exported(f, strict=True).module(), "a call"),
    "`export`, decomposed": (
        lambda f: backward(exported(f).run_decompositions().module()),
        "`backward`",
    ),
    "`export`, save, load, `hessian`": (lambda f: hessian(loss(reloaded(f))), "`hessian`"),
}


def marks(row, name):
    return [needs_compiler, *[pytest.mark.slow] * (name != "jv")] if "Inductor" in row else []


@pytest.mark.parametrize(
    ("row", "name"),
    [
        pytest.param(row, name, marks=marks(row, name))
        for row in [*TRANSFORMS, *TRACERS]
        for name in SUBJECTS
    ],
)
def test_op_agrees_with_its_twin(row, name):
    subject = SUBJECTS[name]
    transform, reference = TRACERS.get(row) or (TRANSFORMS[row], row)
    ours, twin = transform(subject.ours), TRANSFORMS[reference](subject.twin)
    for x in (sample(0), sample(1)):
        torch.testing.assert_close(ours(x), twin(x), rtol=subject.tolerance, atol=subject.tolerance)
