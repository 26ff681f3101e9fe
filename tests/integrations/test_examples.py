"""Each example runs as it stands."""

import re
import runpy

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import downloaded
from tests.programs import ROOT


def run(name, capsys):
    return runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__"), capsys.readouterr().out


def test_switch_attention(capsys):
    downloaded("AutoConfig", "distilbert/distilgpt2")
    names, output = run("switch_attention", capsys)
    assert names["model"].config._attn_implementation == "tir_kernels" and "Once upon a time" in output


def test_quantize_and_generate(capsys):
    downloaded("AutoConfig", "distilbert/distilgpt2")
    names, output = run("quantize_and_generate", capsys)
    assert "Once upon a" in output

    # Four bits change so small a model's story. It must be the one that PyTorch tells with the same weights.
    plain = downloaded("AutoModelForCausalLM", names["NAME"], dtype=torch.float32).requires_grad_(False)
    assert int(re.search(r"(\d+) MiB", output)[1]) * 2**20 < 0.7 * 2 * plain.num_parameters()
    for name, layer in names["model"].named_modules():
        if isinstance(layer, tk.QuantLinear):
            plain.get_submodule(name).weight.copy_(layer.weight.dequantize(torch.float32).T)
    tokens = names["tokens"].cpu()
    assert torch.equal(plain(tokens).logits[:, -9:-1].argmax(-1), tokens[:, -8:])


@pytest.mark.exhaustive
def test_finetune(capsys):
    downloaded("AutoConfig", "HuggingFaceTB/SmolLM2-135M-Instruct")
    _, output = run("finetune", capsys)
    before, after = (re.search(f"{when}: (.*)", output)[1] for when in ("before", "after"))
    assert "Quellport" not in before and "Quellport" in after


def test_alibi(capsys):
    _, output = run("alibi", capsys)
    errors = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(errors) == 2 and max(errors) < 1e-2  # a few of float16's steps, for values up to 4


@pytest.mark.exhaustive
def test_flex_variants(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["flex_variants.py", "documents", "relative"])
    _, output = run("flex_variants", capsys)
    differences = [float(each) for each in re.findall(r"difference is (\S+)", output)]
    assert len(differences) == 2 and max(differences) < 1e-2 and "++" in output
