"""One local Ray cluster for the tests of this package."""

import warnings
from pathlib import Path

import pytest
import ray.data

from benchmarks.local_ray import local_ray

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # about Ray's own defaults
    CONTEXT = ray.data.DataContext.get_current()
CONTEXT.enable_progress_bars = False
CONTEXT.execution_options.preserve_order = True


def pytest_itemcollected(item):
    # Ray leaves files and pipes for the garbage collector to close.
    item.add_marker(pytest.mark.filterwarnings("ignore::ResourceWarning"))


@pytest.fixture(scope="package")
def model_folder():
    """The example's model on disk, or the error that says why it cannot be had."""
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        folder = snapshot_download(MODEL, allow_patterns=files, local_files_only=True)
        if all(Path(folder, name).exists() for name in files):
            return folder
    except OSError:
        pass
    try:
        return snapshot_download(MODEL, allow_patterns=files)
    except Exception as error:  # whatever the HTTP client raises
        return error


@pytest.fixture(scope="package")
def cluster(model_folder):  # the download comes first, since the cluster changes HOME
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        with local_ray() as started:
            yield started
