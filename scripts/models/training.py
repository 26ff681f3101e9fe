"""A training step on a padded batch, in bfloat16 with fused AdamW: attn_implementation "tir_kernels" against "sdpa".

The model is the stack of layers, whose time grows with their number. A vocabulary of 128,256 costs as much as two and
a half layers, which would swamp a short stack: --head adds it, with the real loss.
"""

from functools import partial

import torch
from llama import DEVICE, command_line, make_model, race

import tir_kernels as tk
from tir_kernels.integrations.transformers import attention


def main() -> None:
    parser = command_line(__doc__, layers=4)
    parser.add_argument("--length", type=int, default=4096, help="of the longest of four sequences")
    parser.add_argument("--head", action="store_true", help="train the embedding and the head too")
    options = parser.parse_args()

    tk.register_transformers()
    model = make_model(options, torch.bfloat16).train()
    for part in (model.lm_head, model.model.embed_tokens):
        part.requires_grad_(options.head)
    # With a rate of 0 the update costs the same, and all contestants see the same weights.
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.0, fused=True)
    lengths = torch.tensor([[1], [7 / 8], [3 / 4], [1 / 2]], device=DEVICE) * options.length
    right = torch.arange(options.length, device=DEVICE) < lengths
    ids = torch.randint(1, model.config.vocab_size, right.shape, device=DEVICE)
    target = torch.randn(options.length, model.config.hidden_size, dtype=torch.bfloat16, device=DEVICE)

    def step(implementation: str, mask: torch.Tensor, entry_alone: int = attention.ENTRY_ALONE) -> torch.Tensor:
        model.config._attn_implementation, attention.ENTRY_ALONE = implementation, entry_alone
        optimizer.zero_grad()
        batch = {"input_ids": ids * mask, "attention_mask": mask, "use_cache": False}
        if options.head:
            loss = model(**batch, labels=ids.masked_fill(~mask, -100)).loss
        else:
            loss = (model.model(**batch).last_hidden_state * mask[..., None] * target).sum(-1).mean()
        loss.backward()
        optimizer.step()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    distances = []
    for side, mask in (("right", right), ("left", right.flip(1))):
        steps = {name: partial(step, name, mask) for name in ("sdpa", "tir_kernels")}
        steps["tir_kernels, as one masked call"] = partial(step, "tir_kernels", mask, 2**62)
        gradients = {name: call().float() for name, call in steps.items()}
        times = race(steps, 5)
        for name, time in times.items():
            apart = float((gradients[name] - gradients["sdpa"]).norm() / gradients["sdpa"].norm())
            print(
                f"padded on the {side}, {name}: {time * 1e3:.1f} ms, {times['sdpa'] / time:.2f}x; "
                f"a gradient differs by {apart:.2%}",
                flush=True,
            )
            distances.append(apart)
    if not all(apart < 0.1 for apart in distances):
        raise SystemExit("the gradients differ by more than rounding")


if __name__ == "__main__":
    main()
