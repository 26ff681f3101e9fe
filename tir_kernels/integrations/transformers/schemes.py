"""What a checkpoint's quantization config says about reading its layers. Whatever would be misread is refused."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from tir_kernels.integrations.transformers import float_schemes
from tir_kernels.integrations.transformers.files import read_json
from tir_kernels.integrations.transformers.settings import Scheme, Settings, choice, refuse_others
from tir_kernels.quantization import QuantizedWeight
from tir_kernels.quantization.plain import ceil_div, group_count
from tir_kernels.quantization.state import KEYS, read_state

CONFIG_KEYS = "quantization_config", "compression_config"
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # and the method, where they name none

# The keys that the readers below look at. A key that is neither here nor in INERT_KEYS is refused.
ACTIVATION_KEYS = "act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym"  # AutoRound's
LAYER_KEYS = "bits", "group_size", "desc_act", "pack_dtype", "data_type", *ACTIVATION_KEYS  # a rule may change these
FORMAT_KEYS = "quant_method", "method", "format", "checkpoint_format", "version", "packing_format", "backend"
CHECKPOINT_KEYS = *FORMAT_KEYS, *LAYER_KEYS, "w_bit", "wbits", "q_group_size", "dynamic", "extra_config"
COMPRESSED_KEYS = "quant_method", "version", "format", "config_groups", "sparsity_config"
COMPRESSED_WEIGHT_KEYS = "type", "num_bits", "strategy", "group_size", "symmetric", "actorder"

# AutoRound stores its layers as GPTQ or AWQ does. Its `packing_format` says which, and in which version.
AUTO_ROUND_FORMATS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "gemm",
    "auto_round:awq": "gemm",
}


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
    settings: Settings = {}
    for _, more in reversed(found):
        settings |= {key: value for key, value in more.items() if value is not None}
    last_path, last = found[-1]
    settings.setdefault("quant_method", settings.get("method") or SIDE_FILES.get(last_path.name))
    if last.get("dynamic"):  # the order of these rules matters, and transformers sorts the keys of config.json
        settings["dynamic"] = last["dynamic"]
    try:
        return METHODS[choice(settings, "quant_method", tuple(METHODS))](settings)
    except ValueError as error:
        raise ValueError(f"{' and '.join(dict.fromkeys(str(path) for path, _ in found))}: {error}") from None


def check_weight_only(settings: Settings, understood: Iterable[str]) -> None:
    """What GPTQ, AWQ and AutoRound checkpoints must all say, of the whole model and of each layer."""
    refuse_others(settings, understood)
    choice(settings, "pack_dtype", ("int32", "torch.int32"), "int32")
    choice(settings, "data_type", ("int", "int_sym", "int_asym"), "int")
    choice(settings, "act_bits", (16, 32), 16)  # the other ACTIVATION_KEYS apply only below 16 bits


def weight_groups(settings: Settings) -> list[Settings]:
    """compressed-tensors' `config_groups`, each seen to quantize nothing but weights."""
    groups = list((settings.get("config_groups") or {}).values())
    for group in groups:
        if not isinstance(group, dict) or not isinstance(group.get("weights"), dict):
            raise ValueError(f"config_groups holds {group!r}; each group must describe its weights")
        refuse_others(group, ("format", "weights"))
        refuse_others(group["weights"], COMPRESSED_WEIGHT_KEYS)
    return groups


def layer_rules(settings: Settings) -> Callable[[str], list[Settings]]:
    """Gives, for a layer's name, the settings of each rule that matches it. The rule that wins is the first."""

    def compiled(key: str) -> list[tuple[re.Pattern[str], Settings]]:
        rules = settings.get(key) or {}
        if not isinstance(rules, dict) or not all(isinstance(rule, dict) for rule in rules.values()):
            raise ValueError(f"{key} is {rules!r}; it must give a JSON object for each pattern")
        try:  # a pattern after "-:" names layers that were not quantized, which their tensors show too
            return [(re.compile(x.removeprefix("+:")), rule) for x, rule in rules.items() if not x.startswith("-:")]
        except re.error as error:
            raise ValueError(f"{key} holds {error.pattern!r}, which is no regular expression: {error}") from None

    # GPTQModel matches from the start of the name. AutoRound takes the name itself, else searches anywhere in it.
    dynamic, extra = compiled("dynamic"), compiled("extra_config")

    def matching(name: str) -> list[Settings]:
        rules = [rule for pattern, rule in dynamic if pattern.match(name)]
        rules += [rule for pattern, rule in extra if pattern.pattern == name]
        return rules + [rule for pattern, rule in extra if pattern.search(name)]

    return matching


def by_layer(
    settings: Settings, inputs_of: Callable[[Tensor, int], int]
) -> Callable[[str, dict[str, Tensor]], Settings]:
    """Gives a layer's own settings. `inputs_of` gives a layer's K from its qweight and its bits.

    A rule that the layer's shapes contradict is passed over. That finds the right one even where the rules' order is
    lost, as in a folder with config.json alone. If the shapes fit no rule, the importer says how.
    """
    check_weight_only(settings, (*CHECKPOINT_KEYS, "config_groups"))
    weight_groups(settings)  # a config that was converted from compressed-tensors may keep them
    matching = layer_rules(settings)

    def fits(own: Settings, tensors: dict[str, Tensor]) -> bool:
        bits, size = own["bits"], own["group_size"]
        qweight, qzeros, scales = tensors["qweight"], tensors["qzeros"], tensors["scales"]
        if type(bits) is not int or type(size) is not int or bits < 1 or {qweight.ndim, scales.ndim} != {2}:
            return False
        groups = group_count(inputs_of(qweight, bits), size if size > 0 else None)
        return qzeros.shape == (groups, ceil_div(scales.shape[1] * bits, 32))

    def settings_of(name: str, tensors: dict[str, Tensor]) -> Settings:
        rules = [*matching(name), {}]
        rule = next((rule for rule in rules if fits(settings | rule, tensors)), rules[0])
        check_weight_only(rule, LAYER_KEYS)
        return settings | rule

    return settings_of


def gptq(settings: Settings) -> Scheme:
    settings = {"bits": settings.get("wbits"), "group_size": -1} | settings
    forms = {choice(settings, name, ("gptq", "gptq_v2"), "gptq") for name in ("checkpoint_format", "format")}
    version = 2 if "gptq_v2" in forms else 1
    choice(settings, "bits", (4, 8))
    settings_of = by_layer(settings, lambda qweight, bits: len(qweight) * 32 // bits)

    def read(name: str, tensors: dict[str, Any]) -> QuantizedWeight:
        own = settings_of(name, tensors)
        weight = QuantizedWeight.from_gptq(**tensors, bits=own["bits"], group_size=own["group_size"], version=version)
        if (
            own.get("desc_act")
            and not own.get("static_groups")
            and "g_idx" not in tensors
            and len(tensors["scales"]) > 1
        ):
            raise ValueError("g_idx is missing, though desc_act says that the inputs were reordered")
        return weight

    return Scheme(("qweight", "qzeros", "scales"), ("g_idx",), read)


def awq(settings: Settings) -> Scheme:
    """`zero_point: false` needs nothing: the writers then store the midpoint as every zero point."""
    settings = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size", 128)} | settings
    for name in ("version", "format", "checkpoint_format"):
        choice(settings, name, ("gemm",), "gemm")
    choice(settings, "bits", (4,))
    if settings.get("backend") == "llm-awq":
        raise ValueError("backend is 'llm-awq', whose layout is not supported; it must be AutoAWQ's 'gemm'")
    settings_of = by_layer(settings, lambda qweight, bits: len(qweight))

    def read(name: str, tensors: dict[str, Any]) -> QuantizedWeight:
        own = settings_of(name, tensors)
        choice(own, "bits", (4,))
        return QuantizedWeight.from_awq(**tensors, group_size=own["group_size"])

    return Scheme(("qweight", "qzeros", "scales"), (), read)


def auto_round(settings: Settings) -> Scheme:
    key = "packing_format" if "packing_format" in settings else "backend"  # its earlier name
    form = AUTO_ROUND_FORMATS[choice(settings, key, tuple(AUTO_ROUND_FORMATS), "auto")]
    reader = awq if form == "gemm" else gptq
    return reader({"format": form} | settings)


def has_float_weights(group: Any) -> bool:
    return (
        isinstance(group, dict) and isinstance(group.get("weights"), dict) and group["weights"].get("type") == "float"
    )


def compressed_tensors(settings: Settings) -> Scheme:
    choice(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
    groups = list((settings.get("config_groups") or {}).values())
    if groups and all(map(has_float_weights, groups)):
        refuse_others(settings, COMPRESSED_KEYS)
        return float_schemes.float_quantized(settings, groups)
    forms, reordered = [], []
    for group in weight_groups(settings):
        weights = group["weights"]
        choice(group, "format", ("pack-quantized",), settings.get("format"))
        choice(weights, "type", ("int",), "int")
        grouped = choice(weights, "strategy", ("group", "channel")) == "group"
        size = weights.get("group_size") if grouped else None
        forms.append((choice(weights, "num_bits", (4, 8)), size, weights.get("symmetric", True)))
        reordered.append(grouped and weights.get("actorder") in (True, "group", "dynamic"))
    if not forms:
        raise ValueError("config_groups is empty; it must say how the weights are quantized")
    refuse_others(settings, COMPRESSED_KEYS)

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
        if all(reordered) and "weight_g_idx" not in tensors:
            raise ValueError("weight_g_idx is missing, though actorder says that the inputs were reordered")
        return QuantizedWeight.from_compressed_tensors(**tensors, bits=bits, group_size=size)

    return Scheme(("weight_packed", "weight_scale", "weight_shape"), ("weight_zero_point", "weight_g_idx"), read)


METHODS = {
    "gptq": gptq,
    "awq": awq,
    "auto-round": auto_round,
    "compressed-tensors": compressed_tensors,
    "fp8": float_schemes.fp8,
    "mxfp4": float_schemes.mxfp4,
    "bitsandbytes": float_schemes.bitsandbytes,
}
