"""New pickles hold only lasting names, and the names in old ones all resolve."""

import pickle
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import torchferry
from tests.platforms import needs_ray
from tests.released import write
from torchferry._formats import format1, format2

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTensor remarks on its installation
MISSING = [f".{name}" for name in ("pytensor", "pymc", "ray") if not find_spec(name)]


def private_names(value):
    # A search of the bytes also reaches the pickles inside a pickle.
    return re.findall(rb"torchferry(?:\.\w+)*?\._[\w.]+", pickle.dumps(value))


@pytest.mark.parametrize("package", [name for name in write.PACKAGES if name not in MISSING])
def test_a_public_name_pickles_as_itself(package):
    for name, value in write.public_names(package).items():
        assert (value.__module__, value.__qualname__) == (f"torchferry{package}", name)
        assert pickle.loads(pickle.dumps(value)) is value


@pytest.mark.parametrize(
    "make",
    [
        write.core_objects,
        write.table_objects,
        write.pytensor_objects,
        pytest.param(write.ray_objects, marks=needs_ray),
    ],
)
def test_a_new_pickle_names_no_private_module(make):
    if make is write.pytensor_objects:
        pytest.importorskip("pymc")
    found = {name: private_names(value) for name, value in make().items()}
    assert found and not any(found.values()), found


def test_rows_of_a_mapped_file_name_no_private_module(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(3))
    rows = torchferry.data.Rows({"x": np.load(tmp_path / "x.npy", mmap_mode="r")})
    assert private_names(rows) == []


def test_each_old_name_loads_in_a_process_that_imported_nothing():
    names = [
        f"{package}.{old}"
        for table in (format2.NAMES, format1.NAMES)
        for package, olds in table.items()
        for old in olds
        if package.removeprefix("torchferry") not in MISSING
    ]
    program = """
import pickle, sys
for name in sys.argv[1:]:
    pickle.loads(b"c%s\\n." % name.replace(":", "\\n").encode())
"""
    done = subprocess.run([sys.executable, "-c", program, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
