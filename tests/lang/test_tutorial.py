"""The manual's pages on `tir_kernels.lang` run as they are written. Their blocks assert their own results."""

import re

import pytest
import torch

from tests.programs import ROOT
from tir_kernels.kinds import KINDS


@pytest.fixture
def kinds_restored():
    """The tutorial defines a kernel of the same name as the example's, which other tests have imported."""
    before = dict(KINDS)
    yield
    KINDS.clear()
    KINDS.update(before)


@pytest.mark.parametrize(("page", "kernel"), [("tutorial.md", "gated_gemm"), ("lang.md", "softmax")])
def test_python_blocks_run_in_order(page, kernel, kinds_restored):
    path, names = ROOT / "docs" / page, {"__name__": "page"}
    text = path.read_text()
    with torch.compiler.set_stance(force_backend="aot_eager"):  # Inductor's start alone would double the time
        for block in re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
            lines_above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback gives the page's line
            exec(compile(lines_above + block[1], path, "exec"), names)
    assert names[kernel].declaration.name == kernel
