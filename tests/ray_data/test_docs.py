"""The manual page, the docstrings and the example, which all need a cluster."""

import doctest
import runpy
from pathlib import Path

import pytest

import torchferry.ray
from tests.snippets import run_page

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["ray.md", "batches.md"])
def test_the_manual_pages(page):
    assert run_page(ROOT / "docs" / page)


@pytest.mark.parametrize("name", ["iter_torch_batches", "map_batches"])
def test_the_docstring_examples_that_other_runs_skip(name):
    text = getattr(torchferry.ray, name).__doc__.replace("# doctest: +SKIP", "")
    test = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


def test_the_example_finds_the_passage_that_answers_each_question(model_folder):
    if isinstance(model_folder, Exception):
        pytest.skip(f"the model is not cached and cannot be downloaded: {model_folder}")
    example = runpy.run_path(str(ROOT / "examples" / "embed_text.py"))
    answers = example["main"](model_folder)
    for word, answer in zip(["Bees", "tides", "Yeast"], answers, strict=True):
        assert word in answer
