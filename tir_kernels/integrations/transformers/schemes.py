"""What a checkpoint's quantization config says about reading its layers. Whatever would be misread is refused."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tir_kernels.integrations.transformers.files import read_json
from tir_kernels.quantization import QuantizedWeight
from tir_kernels.quantization.plain import ceil_div, group_count
from tir_kernels.quantization.state import KEYS, read_state

Settings = dict[str, Any]
CONFIG_KEYS = "quantization_config", "compression_config"
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # and the method, where they name none


class Scheme(NamedTuple):
    required: tuple[str, ...]  # a quantized layer's tensors; the first marks it as one
    optional: tuple[str, ...]
    read: Callable[[str, dict[str, Any]], QuantizedWeight]  # from the layer's name and those tensors


SAVED = Scheme(KEYS, (), lambda name, tensors: QuantizedWeight._from_plain(read_state(tensors)))


def take_scheme(folder: Path, config: Settings) -> Scheme:
    """Removes it from `config`, so that transformers looks for no other library. With none, it is our own form."""
    holders = [config, *(x for x in config.values() if isinstance(x, dict))]
    found = [(folder / "config.json", x) for holder in holders for key in CONFIG_KEYS if (x := holder.pop(key, None))]
    found += [(folder / name, read_json(folder / name)) for name in SIDE_FILES if (folder / name).is_file()]
    if not found:
        return SAVED
    if not all(isinstance(settings, dict) for _, settings in found):
        raise ValueError(f"{folder / 'config.json'}: quantization_config must be a JSON object")
    # Some tools write the format only to their own file, so each file fills the gaps of those before it.
    settings = {"quant_method": SIDE_FILES.get(found[-1][0].name)}
    for _, more in reversed(found):
        settings |= more
    try:
        return METHODS[choice(settings, "quant_method", tuple(METHODS))](settings)
    except ValueError as error:
        raise ValueError(f"{' and '.join(dict.fromkeys(str(path) for path, _ in found))}: {error}") from None


def choice(settings: Settings, name: str, accepted: tuple[Any, ...], default: Any = None) -> Any:
    given = default if settings.get(name) is None else settings[name]
    value = given.lower() if isinstance(given, str) else given
    if value not in accepted:
        raise ValueError(f"{name} is {given!r}, which is not supported; it must be {' or '.join(map(repr, accepted))}")
    return value


def absent(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise ValueError(f"{name} is {settings[name]!r}, which is not supported: only plain packed weights are")


def gptq(settings: Settings) -> Scheme:
    forms = {choice(settings, name, ("gptq", "gptq_v2"), "gptq") for name in ("checkpoint_format", "format")}
    choice(settings, "bits", (4, 8))
    absent(settings, "is_marlin_format", "adapter")

    def read(name: str, tensors: dict[str, Any]) -> QuantizedWeight:
        rules = (settings.get("dynamic") or {}).items()  # GPTQModel's settings for the layers that a pattern matches
        own = settings | next((more for rule, more in rules if re.match(rule.removeprefix("+:"), name)), {})
        form = {"bits": own["bits"], "group_size": own.get("group_size", -1), "version": 1 + ("gptq_v2" in forms)}
        return QuantizedWeight.from_gptq(**tensors, **form)

    return Scheme(("qweight", "qzeros", "scales"), ("g_idx",), read)


def awq(settings: Settings) -> Scheme:
    settings = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size", 128)} | settings
    for name in ("version", "format", "checkpoint_format"):
        choice(settings, name, ("gemm",), "gemm")
    choice(settings, "bits", (4,), 4)
    choice(settings, "zero_point", (True,), True)
    if settings.get("backend") == "llm-awq":
        raise ValueError("backend is 'llm-awq', whose layout is not supported; it must be AutoAWQ's 'gemm'")

    def read(name: str, tensors: dict[str, Any]) -> QuantizedWeight:
        return QuantizedWeight.from_awq(**tensors, group_size=settings["group_size"])

    return Scheme(("qweight", "qzeros", "scales"), (), read)


def compressed_tensors(settings: Settings) -> Scheme:
    absent(settings, "kv_cache_scheme", "transform_config")
    choice(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
    forms = []
    for group in (settings.get("config_groups") or {}).values():
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            raise ValueError(f"config_groups holds {group!r}; each group must describe its weights")
        choice(group, "format", ("pack-quantized",), settings.get("format"))
        absent(group, "input_activations", "output_activations")
        choice(weights, "type", ("int",), "int")
        grouped = choice(weights, "strategy", ("group", "channel")) == "group"
        size = weights.get("group_size") if grouped else None
        forms.append((choice(weights, "num_bits", (4, 8)), size, weights.get("symmetric", True)))
    if not forms:
        raise ValueError("config_groups is empty; it must say how the weights are quantized")

    def read(name: str, tensors: dict[str, Any]) -> QuantizedWeight:
        """A layer's shapes tell which group it is in. If they fit none, the importer says how."""

        def fits(bits: int, size: int | None, symmetric: bool) -> bool:
            K = int(tensors["weight_shape"][-1])
            widths = tensors["weight_packed"].shape[-1], tensors["weight_scale"].shape[-1]
            complete = symmetric or "weight_zero_point" in tensors
            return complete and widths == (ceil_div(K * bits, 32), group_count(K, size))

        bits, size, symmetric = next((form for form in forms if fits(*form)), forms[0])
        if not symmetric and "weight_zero_point" not in tensors:
            raise ValueError("weight_zero_point is missing, though the config says that the weights are asymmetric")
        return QuantizedWeight.from_compressed_tensors(**tensors, bits=bits, group_size=size)

    return Scheme(("weight_packed", "weight_scale", "weight_shape"), ("weight_zero_point", "weight_g_idx"), read)


METHODS = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors}
