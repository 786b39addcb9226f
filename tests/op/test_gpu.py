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
        lambda f: torch.compile(lambda x: f(x) + 1, fullgraph=True),
    ],
    ids=["call", "jacfwd", "vmap(grad)", "inductor"],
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


def test_function_waits_for_the_current_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.full((4096, 4096), 1 / 4096, device="cuda", dtype=torch.float64)
        for _ in range(4):
            x = x @ x
        result = jv(0, x[0, :8] * 4096).cpu()
    assert_close(result, jv(0, torch.ones(8, dtype=torch.float64)))


def test_autocast():
    eye = torch.eye(2, device="cuda")
    with torch.autocast("cuda"):
        assert_close(expm(eye @ eye), (eye * torch.e).half())


def test_cuda_graphs_run_the_function_every_time():
    f = torch.compile(lambda x: jv(1, x + 1) * 2, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        assert_close(f(sample(seed).cuda()).cpu(), jv(1, sample(seed) + 1) * 2)


def test_debug_callback_gets_host_values():
    seen = []
    vmap(lambda x: debug_callback(seen.append, x) or x)(torch.arange(3, device="cuda"))
    assert seen == [0, 1, 2]
