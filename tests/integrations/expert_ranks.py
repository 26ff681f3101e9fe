"""Expert parallelism, as each of two gloo processes checks it against the whole. Its argument is a model's folder."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import tir_kernels as tk
from tests.integrations.models import logits_of
from tests.integrations.test_experts import ONLY_EXPERTS, assert_close_in_16_bits, experts_of, gradients
from tests.ops.test_experts import layer


def by_hand():
    """Each rank counts ids from its own first expert, so the other's fall outside."""
    x, gate_up, down, ids, weights = layer("cpu", 20, E=4)
    own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    part = tk.moe(x, gate_up[own], down[own], ids - own.start, weights).float()
    dist.all_reduce(part)
    assert_close_in_16_bits(part, tk.moe(x, gate_up, down, ids, weights))


def through_transformers(folder, **options):
    options |= {"attn_implementation": "eager", "experts_implementation": "tir_kernels"}
    whole = AutoModelForCausalLM.from_pretrained(folder, **options)
    parallel = DistributedConfig(tp_size=2, enable_expert_parallel=True)
    shared = AutoModelForCausalLM.from_pretrained(folder, distributed_config=parallel, **options)
    assert_close_in_16_bits(logits_of(shared), logits_of(whole))
    actual, expected = (gradients(model)["model.embed_tokens.weight"] for model in (shared, whole))
    assert_close_in_16_bits(actual, expected)
    return shared


def data_parallel(folder):
    """DDP broadcasts every parameter, and writes it back. The experts have to stay as they are."""
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=tk.QuantizationConfig(**ONLY_EXPERTS))
    expected = logits_of(model)
    assert torch.equal(logits_of(torch.nn.parallel.DistributedDataParallel(model), "cpu"), expected)
    assert experts_of(model).quantized_down_proj.bits == 4


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=int(os.environ["RANK"]), world_size=2, timeout=timedelta(minutes=5)
    )
    tk.register_transformers()
    by_hand()
    data_parallel(folder)
    through_transformers(folder)
    model = through_transformers(folder, quantization_config=tk.QuantizationConfig(**ONLY_EXPERTS))
    assert len(experts_of(model).down_proj) == 2
    with pytest.raises(ValueError, match="only this rank's share"):
        model.save_pretrained(folder / "saved")
    print("all passed", flush=True)
    dist.destroy_process_group()
