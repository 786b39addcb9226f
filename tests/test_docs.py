"""Every snippet of the manual, and the demo, runs."""

import pytest

from examples import digits
from tests.platforms import HAS_RAY, needs_thread_clocks
from tests.snippets import ROOT, run_page

# The pages that use Ray run in tests/ray_data, under the fixture that keeps Ray on loopback.
WITH_RAY = ("ray.md", "batches.md") if HAS_RAY else ("ray.md",)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name not in WITH_RAY and "```py" in page.read_text(encoding="utf-8")
]


# The warnings that a page tells its reader to expect.
WARNINGS = {
    "README.md": [
        "The given NumPy array is not writable",
        "Converting a tensor with requires_grad",
    ],
    "pymc.md": ["Numba will use object mode"],
}


def case(page):
    marks = [pytest.mark.filterwarnings(f"ignore:{text}") for text in WARNINGS.get(page.name, [])]
    marks += [needs_thread_clocks] if page.name == "read-only.md" else []  # It saves over a file.
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", [case(page) for page in PAGES])
def test_snippets(page):
    assert run_page(page) > 0


def test_the_demo_learns_the_digits(capsys):
    assert digits.main() > 0.93
    assert "bfloat16" in capsys.readouterr().out
