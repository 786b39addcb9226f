import asyncio
import gc
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.platforms import HAS_COMPILER, HAS_FORK, HAS_RAY, IS_WINE

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if IS_WINE:
    # Under Wine 8.0, the default event loop can miss a call from another thread, and Zarr hangs.
    asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())

# Programs. Importing them for doctests would load torch's OpInfo database, or need PyTensor.
collect_ignore = ["memory/readonly/sweep.py", "released/write.py"]
collect_ignore += [] if HAS_RAY else ["ray_data"]

NO_COMPILER = "ignore:torchferry.pytensor could not compile.*InvalidCxxCompiler"

# Under Wine a spawned process takes 0.7 GB, so the tests that start several run one at a time.
SPAWNING = (
    "tests/data/epochs/test_loaders.py",
    "tests/memory/batches/",
    "tests/memory/readonly/test_processes.py",
)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    is_simulated = getattr(sys.modules.get("tests.simulated_cuda"), "IS_ACTIVE", False)
    for item in items:
        if not HAS_FORK and item.nodeid.startswith(SPAWNING):
            item.add_marker(pytest.mark.xdist_group("spawning"))
        if not HAS_COMPILER:  # The linker then says so, and must give the same values eagerly.
            item.add_marker(pytest.mark.filterwarnings(NO_COMPILER))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA, real or simulated"))
        elif item.get_closest_marker("real_gpu") and is_simulated:
            item.add_marker(pytest.mark.skip(reason="needs real CUDA"))
        elif item.get_closest_marker("simulated_gpu") and not is_simulated:
            item.add_marker(pytest.mark.skip(reason="needs simulated CUDA"))


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_frozen():
    """Keeps the collector to the objects of this module. A pass over all takes two seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def without_float64():
    """Makes the simulated devices refuse float64, as Apple's MPS does."""
    with sys.modules["tests.simulated_cuda"].without_float64():
        yield
