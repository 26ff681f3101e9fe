"""What a family of models expects of an attention function, as its `modeling_*` module shows."""

import sys
from functools import cache

import torch
from transformers import PreTrainedModel


def _defined(name: str) -> list[type]:
    """`name` is that of the family's modeling module, or of its configuration module."""
    module = sys.modules.get(name.replace(".configuration_", ".modeling_"))
    members = vars(module).values() if module else ()
    return [x for x in members if isinstance(x, type) and module and x.__module__ == module.__name__]


@cache
def _conventions(name: str) -> tuple[bool, bool]:
    classes = _defined(name)
    models = [x for x in classes if issubclass(x, PreTrainedModel)]
    attends = bool(models) and any("Attention" in x.__name__ for x in classes if issubclass(x, torch.nn.Module))
    fixed = attends and "ALL_ATTENTION_FUNCTIONS" not in vars(sys.modules[classes[0].__module__])
    return fixed, all(getattr(model, "_supports_sdpa", False) for model in models)


@torch.compiler.assume_constant_result
def has_its_own_attention(name: str) -> bool:
    """Such a family never calls the registered function, and would misread our masks."""
    return _conventions(name)[0]


@torch.compiler.assume_constant_result
def follows_sdpa(name: str) -> bool:
    """Whether it copes with boolean masks, and with none standing for a causal one."""
    return _conventions(name)[1]
