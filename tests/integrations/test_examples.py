"""Each example runs as it stands."""

import re
import runpy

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
    before, after = map(int, re.findall(r"(\d+) MiB", output))
    assert after < 0.7 * before and "Once upon a" in output

    # Four bits change so small a model's story. It must be the one that PyTorch tells with the same weights.
    plain = downloaded("AutoModelForCausalLM", names["NAME"], dtype=torch.float32).requires_grad_(False)
    for name, layer in names["model"].named_modules():
        if isinstance(layer, tk.QuantLinear):
            plain.get_submodule(name).weight.copy_(layer.weight.dequantize(torch.float32).T)
    tokens = names["tokens"].cpu()
    assert torch.equal(plain(tokens).logits[:, -9:-1].argmax(-1), tokens[:, -8:])


def test_alibi(capsys):
    _, output = run("alibi", capsys)
    errors = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(errors) == 2 and max(errors) < 1e-2  # a few of float16's steps, for values up to 4
