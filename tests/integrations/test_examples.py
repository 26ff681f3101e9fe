"""Each example runs as it stands."""

import re
import runpy

from tests.integrations.models import downloaded
from tests.programs import ROOT


def run(name, capsys):
    return runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__"), capsys.readouterr().out


def test_switch_attention(capsys):
    downloaded("AutoConfig", "distilbert/distilgpt2")
    names, output = run("switch_attention", capsys)
    assert names["model"].config._attn_implementation == "tir_kernels" and "Once upon a time" in output


def test_quantize_and_generate(capsys):
    downloaded("AutoConfig", "distilbert/distilgpt2")
    _, output = run("quantize_and_generate", capsys)
    before, after = map(int, re.findall(r"(\d+) MiB", output))
    assert after < 0.7 * before and "Once upon a time" in output


def test_alibi(capsys):
    _, output = run("alibi", capsys)
    errors = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(errors) == 2 and max(errors) < 1e-2  # a few of float16's steps, for values up to 4
