import pytest
import torch
from torch.func import grad, jacfwd, vmap
from torch.testing import assert_close

from tests.op.subjects import SUBJECTS, expm, jv, sample
from torchferry import debug_callback, numpy_op

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:There is a performance drop")]


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jacfwd,
        lambda f: lambda x: vmap(grad(lambda x: f(x).sum()))(torch.stack([x, x.T])),
        lambda f: torch.compile(lambda x: f(x) + 1, backend="aot_eager", fullgraph=True),
        pytest.param(
            lambda f: torch.compile(lambda x: f(x) + 1, fullgraph=True), marks=pytest.mark.real_gpu
        ),
    ],
    ids=["call", "jacfwd", "vmap(grad)", "aot_eager", "inductor"],
)
def test_results_return_to_the_device(name, transform):
    f = transform(SUBJECTS[name].ours)
    for x in (sample(0), sample(1)):
        assert_close(f(x.cuda()), f(x).cuda())


def test_cpu_arguments_join_device_ones_and_get_cpu_gradients():
    multiply = numpy_op(lambda a, b: a * b, signature="(),()->()", vectorized=True)
    multiply.register_vjp(lambda x, y, g: (g * x[1], g * x[0]))
    a, b = sample(0).requires_grad_(), sample(1).cuda()
    multiply(a, b).sum().backward()
    assert_close(a.grad, b.cpu())
    assert jv(sample(0).numpy(), b).device == b.device


@pytest.mark.parametrize("rules", ["vjp", "jvp", "numpy", "none"])
@pytest.mark.parametrize("signature", ["(),()->()", "(),(n)->(n)"])
def test_numbers_bring_no_float64_to_the_device(without_float64, rules, signature):
    op = numpy_op(lambda a, b: a * b, signature=signature, finite_differences=rules == "none")
    if rules == "jvp":
        op.register_jvp(lambda x, y, t: t[0] * x[1] + t[1] * x[0])
    elif rules != "none":
        op.register_vjp(lambda x, y, g: (g * x[1], g * x[0]), numpy=rules == "numpy")
    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    op(0.5, x).sum().backward()
    tangent = torch.func.jvp(lambda x: op(0.5, x), (x,), (x,))[1]
    assert x.grad.tolist() == tangent.tolist() == [[0.5, 0.5]] * 2


def test_state_reaches_the_thread_that_runs_backward():
    runs = []
    op = numpy_op(lambda x: (runs.append(1) or 2 * x, 2.0), state=True)
    op.register_vjp(lambda x, y, g, state: state * g, numpy=True)
    x = torch.ones(2, device="cuda", requires_grad=True)
    op(x).sum().backward()
    assert (x.grad.tolist(), runs) == ([2, 2], [1])


def test_function_waits_for_the_current_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.full((512, 512), 1 / 512, device="cuda", dtype=torch.float64)
        for _ in range(4):
            x = x @ x
        result = jv(0, x[0, :8] * 512).cpu()
    assert_close(result, jv(0, torch.ones(8, dtype=torch.float64)))


def test_autocast():
    eye = torch.eye(2, device="cuda")
    with torch.autocast("cuda"):
        assert_close(expm(eye @ eye), (eye * torch.e).half())


@pytest.mark.real_gpu
def test_cuda_graphs_run_the_function_every_time():
    f = torch.compile(lambda x: jv(1, x + 1) * 2, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        assert_close(f(sample(seed).cuda()).cpu(), jv(1, sample(seed) + 1) * 2)


def test_debug_callback_gets_host_values():
    seen = []
    vmap(lambda x: debug_callback(seen.append, x) or x)(torch.arange(3, device="cuda"))
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "aot_eager"},
        pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.real_gpu),
    ],
    ids=str,
)
def test_compiled_debug_callback_runs_every_time(options):
    seen = []

    def f(x):
        debug_callback(lambda value: seen.append(value.item()), x + 1)
        return 2 * x

    run = torch.compile(f, fullgraph=True, **options)
    assert [run(torch.tensor(step).cuda()).item() for step in range(4)] == [0, 2, 4, 6]
    assert seen == [1, 2, 3, 4]
