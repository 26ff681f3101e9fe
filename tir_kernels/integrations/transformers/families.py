"""What a family of models expects of an attention function, as its `modeling_*` module shows."""

import importlib
import logging
import sys
from contextlib import suppress
from functools import cache, wraps
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import PreTrainedModel

from tir_kernels.integrations.transformers import NAME

logger = logging.getLogger("tir_kernels")


class Conventions(NamedTuple):
    replaceable: bool  # some of its layers call the registered attention function
    fixed: bool  # it has attention layers, and none of them does
    supports_sdpa: bool
    # Dicts from which some of its layers take their class by the implementation's name, such as "eager".
    class_tables: list[dict[str, Any]]


@cache
def _conventions(name: str) -> Conventions:
    """`name` is that of the family's modeling module, or of its configuration module."""
    name = name.replace(".configuration_", ".modeling_")
    if name.startswith("transformers.models."):
        with suppress(ImportError):  # a config that only describes a part of another family's model has none
            importlib.import_module(name)
    members = vars(sys.modules[name]) if name in sys.modules else {}
    classes = [x for x in members.values() if isinstance(x, type) and x.__module__ == name]
    models = [x for x in classes if issubclass(x, PreTrainedModel)]
    attends = bool(models) and any("Attention" in x.__name__ for x in classes if issubclass(x, torch.nn.Module))
    replaceable = "ALL_ATTENTION_FUNCTIONS" in members
    return Conventions(
        replaceable=replaceable,
        fixed=attends and not replaceable,
        supports_sdpa=all(getattr(model, "_supports_sdpa", False) for model in models),
        class_tables=[x for x in members.values() if type(x) is dict and isinstance(x.get("eager"), type)],
    )


@torch.compiler.assume_constant_result
def has_its_own_attention(name: str) -> bool:
    """Such a family has layers that never call the registered function, so it is loaded without our name."""
    conventions = _conventions(name)
    return conventions.fixed or bool(conventions.class_tables)


@torch.compiler.assume_constant_result
def misreads_our_masks(name: str) -> bool:
    return _conventions(name).fixed


@torch.compiler.assume_constant_result
def follows_sdpa(name: str) -> bool:
    """Whether it copes with boolean masks, and with none standing for a causal one."""
    return _conventions(name).supports_sdpa


def own_attention_message(config: Any) -> str:
    return (
        f"{type(config).__name__.removesuffix('Config')} models have attention code of their own, which "
        f'attn_implementation="{NAME}" cannot replace. Load them without it, or give it in a dict to other parts of '
        "the model alone; tk.use_for_sdpa() serves code that calls F.scaled_dot_product_attention"
    )


def _parts(config: Any) -> list[Any]:
    """The configs directly inside a config, such as those of a vision tower and a language model."""
    return [part for key in config.sub_configs if hasattr(part := getattr(config, key, None), "sub_configs")]


def _families(config: Any) -> list[Conventions]:
    return [_conventions(type(config).__module__), *(x for part in _parts(config) for x in _families(part))]


def _never_calls_us(config: Any) -> bool:
    """A model with no attention at all, such as Mamba, has nothing to replace, and may take any name."""
    families = _families(config)
    return any(family.fixed for family in families) and not any(family.replaceable for family in families)


def _refuse_layer(config: Any, *arguments: Any, **options: Any) -> NoReturn:
    raise ValueError(own_attention_message(config))


def _accept(model: Any, is_being_built: bool) -> str:
    """The implementation that a model gets when ours is asked for."""
    config = model.config
    if _never_calls_us(config):
        if is_being_built:
            raise ValueError(own_attention_message(config))
        logger.warning(own_attention_message(config))  # as `set_attn_implementation` does for the families it knows
        return config._attn_implementation
    if is_being_built:
        for part in _parts(config):
            if part._attn_implementation == NAME and _never_calls_us(part):
                logger.warning("The part of the model that %s describes keeps its own attention", type(part).__name__)
                part._attn_implementation = "eager"
        for family in _families(config):
            for table in family.class_tables:
                table[NAME] = _refuse_layer  # in place of a bare KeyError
    return NAME


@cache
def check_families_on_loading() -> None:
    """transformers asks a model whether it supports "sdpa", but takes a registered name on trust, and has no hook."""
    unchecked = PreTrainedModel.get_correct_attn_implementation

    @wraps(unchecked)
    def checked(self: Any, requested_attention: str | None, is_init_check: bool = False) -> str:
        implementation = unchecked(self, requested_attention, is_init_check)
        return _accept(self, is_being_built=is_init_check) if implementation == NAME else implementation

    PreTrainedModel.get_correct_attn_implementation = checked
