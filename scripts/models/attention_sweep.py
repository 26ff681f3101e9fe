"""Our attention against eager attention, in a small random model of each transformers family.

A family passes if it gives eager's logits through our function, has no attention, or is refused by name.
"""

import argparse
import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from small_models import NotSmall, auto_class, build, families, inputs
from torch import Tensor

import tir_kernels as tk

TOLERANCE = 1e-4  # of the largest logit, in float32
SHARPNESS = 4  # times the initial weights of queries and keys, under which attention is almost uniform
PADDING = 5  # tokens of the first entry
Case = Callable[[Any], Tensor]


def padded(batch: dict[str, Tensor], side: str) -> dict[str, Tensor]:
    mask = batch["attention_mask"].clone()
    mask[0, slice(PADDING) if side == "left" else slice(-PADDING, None)] = 0
    return batch | {"attention_mask": mask}


def logits(batch: dict[str, Tensor], model: Any, **options: Any) -> Tensor:
    """Of the real tokens: what padding computes is arbitrary."""
    result, mask = model(**batch, **options).logits, batch.get("attention_mask")
    return result[mask.bool()] if mask is not None and result.shape[:2] == mask.shape else result


def generated(batch: dict[str, Tensor], cache: str | None, model: Any) -> Tensor:
    batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "cache_implementation": cache}
    output = model.generate(**batch, **options, disable_compile=True, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


def cases(model: Any) -> Iterator[tuple[str, Case]]:
    batch = inputs(model)
    yield "plain", partial(logits, batch)
    if "input_ids" not in batch:
        return
    yield "padded on the right", partial(logits, padded(batch, "right"))
    yield "padded on the left", partial(logits, padded(batch, "left"))
    if model.can_generate():
        yield "last logits", partial(logits, batch, logits_to_keep=4)
        yield "generating", partial(generated, padded(batch, "left"), None)
        yield "generating in a static cache", partial(generated, batch, "static")


def sharpen(model: Any) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and any(part in name for part in ("q_proj", "k_proj", "query", "key", "qkv", "c_attn")):
            weight *= SHARPNESS


@torch.no_grad()
def verdict(family: str, **changes: Any) -> tuple[str, str]:
    """One of "right", "no attention", "refused", "not small" and "FAILED", and the details."""
    try:
        eager = build(family, **changes)
    except NotSmall as error:
        return "not small", str(error)
    sharpen(eager)
    tk.register_transformers()
    registered = transformers.AttentionInterface._global_mapping
    function, name = mock.Mock(wraps=registered["tir_kernels"]), "loading"
    try:
        ours = auto_class(family).from_config(copy.deepcopy(eager.config), attn_implementation="tir_kernels").eval()
        ours.load_state_dict(eager.state_dict())
        for name, case in cases(eager):
            try:
                torch.manual_seed(0)  # some families draw numbers in eval mode too
                expected = case(eager)
            except Exception:  # the family cannot do this with any attention
                continue
            torch.manual_seed(0)
            with mock.patch.dict(registered, tir_kernels=function):
                apart = float((case(ours) - expected).abs().max() / expected.abs().max())
            if not apart <= TOLERANCE:
                return "FAILED", f"{name}: the logits are {apart:.1e} apart"
    except Exception as error:
        by_name = isinstance(error, ValueError) and "tir_kernels" in str(error)
        return "refused" if by_name else "FAILED", f"{name}: {type(error).__name__}: {str(error)[:120]}"
    if function.called:
        return "right", ""
    if any("Attention" in type(module).__name__ for module in ours.modules()):
        return "FAILED", "it takes our name and never calls us"
    return "no attention", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="by default, all")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for family in parser.parse_args().families or families():
        outcome, details = verdict(family)
        counts[outcome] += 1
        print(f"{family:32} {outcome:12} {details}", flush=True)
    print(dict(counts))
    raise SystemExit(1 if counts["FAILED"] else 0)


if __name__ == "__main__":
    main()
