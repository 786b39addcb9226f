"""Every snippet of the manual, and the demo, runs."""

import pytest

from examples import digits
from tests.snippets import ROOT, run_page

# The pages that use Ray run in tests/ray_data, under the fixture that keeps Ray on loopback.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name not in ("ray.md", "tables.md") and "```py" in page.read_text(encoding="utf-8")
]


# The README shows what plain PyTorch does, which includes these warnings.
PLAIN_WARNINGS = pytest.mark.filterwarnings(
    "ignore:The given NumPy array is not writable", "ignore:Converting a tensor with requires_grad"
)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[PLAIN_WARNINGS] * (page.name == "README.md")) for page in PAGES],
    ids=lambda page: page.name,
)
def test_snippets(page):
    assert run_page(page) > 0


def test_the_demo_learns_the_digits(capsys):
    assert digits.main() > 0.93
    assert "bfloat16" in capsys.readouterr().out
