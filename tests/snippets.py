"""Runs the code blocks of a Markdown page."""

import contextlib
import doctest
import re
import sys
import tempfile
import types
from pathlib import Path

from tests.platforms import HAS_RAY

ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_page(path):
    """Run the blocks in order, in one namespace and a scratch directory. Returns their number.

    Where Ray is not installed, a block that imports it is left out.
    """
    path = Path(path).resolve()
    text = path.read_text(encoding="utf-8")
    blocks = [block for block in _BLOCK.finditer(text) if HAS_RAY or "import ray" not in block[2]]
    module = types.ModuleType("snippets_" + path.stem.replace("-", "_"))
    sys.modules[module.__name__] = module  # dataclasses and pickle look their module up
    # Windows cannot delete a file that the page still has mapped.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        contextlib.chdir(scratch),
    ):
        for block in blocks:
            line = text.count("\n", 0, block.start(2))
            if block[1] == "python":
                exec(compile("\n" * line + block[2], str(path), "exec"), vars(module))
            else:
                _run_doctest(block[2], vars(module), path, line)
    return len(blocks)


def _run_doctest(source, namespace, path, line):
    test = doctest.DocTestParser().get_doctest(source, {}, path.name, str(path), line)
    test.globs = namespace
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    result = runner.run(test, out=report.append, clear_globs=False)
    assert not result.failed, "".join(report)
