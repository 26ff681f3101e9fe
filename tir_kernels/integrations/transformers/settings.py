"""What the readers of all checkpoints' quantization configs share: what they give, and how they refuse a key."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tir_kernels.integrations.transformers.inert_keys import INERT_KEYS
from tir_kernels.quantization import QuantizedWeight

Settings = dict[str, Any]


class Scheme(NamedTuple):
    required: tuple[str, ...]  # a quantized layer's tensors; the first marks it as one
    optional: tuple[str, ...]
    read: Callable[[str, dict[str, Any]], QuantizedWeight]  # from the layer's name and those tensors
    separator: str = "."  # between the name of a layer and that of its tensor


def choice(settings: Settings, name: str, accepted: tuple[Any, ...], default: Any = None) -> Any:
    given = default if settings.get(name) is None else settings[name]
    value = given.lower() if isinstance(given, str) else given
    if value not in accepted:
        raise ValueError(f"{name} is {given!r}, which is not supported; it must be {' or '.join(map(repr, accepted))}")
    return value


def refuse_others(settings: Settings, understood: Iterable[str]) -> None:
    """Writers keep adding features, such as rotations, that change what the same tensors mean. Each has a key."""
    for name, value in settings.items():
        if value and name not in understood and name not in INERT_KEYS:
            raise ValueError(
                f"{name} is {value!r}, which is not supported: only plain packed weights are, and ignoring it may "
                "give wrong results. If it only records how the checkpoint was made, remove it"
            )
