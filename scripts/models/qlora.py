"""A QLoRA step on one sequence against a LoRA step in bfloat16: the time, and the memory of the frozen weights.

Both train adapters of the same rank on every linear layer but the head, with fused AdamW and the real loss. They are
timed with gradient checkpointing, as `prepare_model_for_kbit_training` sets a model up, and without it if asked.
"""

import copy
from functools import partial
from typing import Any

import peft
import torch
from llama import DEVICE, command_line, make_model, race

import tir_kernels as tk


def with_adapters(model: Any, rank: int, in_float32: bool) -> Any:
    torch.manual_seed(1)
    options = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=rank, lora_alpha=2 * rank)
    return peft.get_peft_model(model, options, autocast_adapter_dtype=in_float32).train()


def main() -> None:
    parser = command_line(__doc__, layers=32)
    parser.add_argument("--length", type=int, default=4096, help="tokens in a step")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--attention", default="sdpa", choices=["sdpa", "tir_kernels"], help="of the quantized model")
    parser.add_argument("--bfloat16-adapters", action="store_true", help="PEFT's default is float32, under autocast")
    parser.add_argument("--no-checkpointing", action="store_true", help="time that too, which takes far more memory")
    options = parser.parse_args()

    tk.register_transformers()
    plain = make_model(options, torch.bfloat16)
    quantized = tk.quantize_model(copy.deepcopy(plain), bits=4, group_size=128)
    quantized.set_attn_implementation(options.attention)
    # The float model gets the rounded weights, so that the two must agree.
    for name, layer in quantized.named_modules():
        if isinstance(layer, tk.QuantLinear):
            plain.get_submodule(name).weight.data.copy_(layer.weight.dequantize())
    before, after = plain.get_memory_footprint(), quantized.get_memory_footprint()
    print(f"weights: {after / 2**30:.2f} GiB against {before / 2**30:.2f} GiB, {after / before:.1%}", flush=True)

    adapt = partial(with_adapters, rank=options.rank, in_float32=not options.bfloat16_adapters)
    models = {"LoRA": adapt(plain), "QLoRA": adapt(quantized)}
    trained = {name: [x for x in model.parameters() if x.requires_grad] for name, model in models.items()}
    # With a rate of 0 the update costs the same, and both keep the same adapters.
    optimizers = {name: torch.optim.AdamW(parameters, lr=0.0, fused=True) for name, parameters in trained.items()}
    ids = torch.randint(1, plain.config.vocab_size, (1, options.length), device=DEVICE)

    def step(name: str) -> None:
        optimizers[name].zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = models[name](input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizers[name].step()

    def measure(label: str) -> float:
        """Prints the times, and gives the distance between the two gradients."""
        steps = {name: partial(step, name) for name in models}
        race(steps, 1)  # builds the kernels, and fills the allocator
        times = race(steps, 3)
        theirs, ours = (torch.cat([x.grad.flatten().float() for x in parameters]) for parameters in trained.values())
        apart = float((ours - theirs).norm() / theirs.norm())
        print(
            f"{label}: QLoRA {times['QLoRA'] * 1e3:.0f} ms, LoRA {times['LoRA'] * 1e3:.0f} ms, "
            f"{times['LoRA'] / times['QLoRA']:.2f}x; the gradients differ by {apart:.1%}",
            flush=True,
        )
        return apart

    for model in models.values():
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    distances = [measure("with checkpointing")]
    if options.no_checkpointing:
        for model in models.values():
            model.gradient_checkpointing_disable()
        distances.append(measure("without checkpointing"))
    if not all(apart < 0.2 for apart in distances):
        raise SystemExit("the gradients differ by more than rounding")


if __name__ == "__main__":
    main()
