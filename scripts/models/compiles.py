"""How many kernels one model's generation compiles from a cold cache, over varied lengths, and how long that takes."""

import os
import tempfile
from pathlib import Path

import torch
from llama import DEVICE, command_line, make_model, seconds

import tir_kernels as tk


def main() -> None:
    parser = command_line(__doc__, layers=2)
    parser.add_argument("--quantize", action="store_true", help="go on to the same model in 4 bits")
    options = parser.parse_args()

    tk.register_transformers()
    model = make_model(options)

    def generate(*lengths: int) -> None:
        mask = torch.arange(max(lengths), device=DEVICE).flip(0) < torch.tensor(lengths, device=DEVICE)[:, None]
        ids = torch.randint(1, model.config.vocab_size, mask.shape, device=DEVICE) * mask
        model.generate(input_ids=ids, attention_mask=mask.long(), max_new_tokens=4, do_sample=False)

    def prompts() -> None:
        for length in (1, 7, 33, 100, 300, 1100, 2500)[: 4 if options.tiny else None]:
            generate(length)

    def batches() -> None:
        for lengths in ((5, 2), (40, 17, 31), (600, 350, 20, 511, 8))[: 2 if options.tiny else None]:
            generate(*lengths)

    prompts(), batches()  # with sdpa, so that PyTorch's own start is not counted
    model.set_attn_implementation("tir_kernels")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TIR_KERNELS_CACHE=cache, TIR_KERNELS_PATH="")
        stages = {"single prompts": prompts, "padded batches": batches}
        stages |= {"in 4 bits": lambda: (tk.quantize_model(model), prompts(), batches())} if options.quantize else {}
        total = 0.0
        for name, stage in stages.items():
            total += seconds(stage)
            print(f"{name}: {len(list(Path(cache).rglob('*.so')))} kernels and {total:.1f} s so far", flush=True)


if __name__ == "__main__":
    main()
