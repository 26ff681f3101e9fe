"""Quantizes, saves and loads a small random model of each transformers family, and compares the logits.

For each family, in float16:
  after loading   `quantize_model` runs, and gives the logits of a float model with the same rounded weights
  saved           `from_pretrained` and `load_quantized` read back what `save_pretrained` wrote
  while loading   `from_pretrained(quantization_config=...)` on the float checkpoint gives the same
  unregistered    a transformers that does not know our quantizer refuses the folder, even if told to ignore sizes
"""

import argparse
import copy
import json
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from small_models import NotSmall, auto_class, build, families, inputs
from transformers.integrations.moe import ExpertsInterface
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import tir_kernels as tk
from tir_kernels.quantization.experts import stack_of, views
from tir_kernels.quantization.linears import matrix_of

OPTIONS: dict[str, Any] = {"bits": 4, "group_size": 32, "symmetric": False}
ROUNDING = 0.02  # of the largest logit: how far two orders of summing in float16 may lie apart after a few layers


def logits(model: Any) -> torch.Tensor:
    torch.manual_seed(0)  # some families draw numbers even in eval mode
    return model(**inputs(model)).logits.float()


def quantized_layers(model: Any) -> dict[str, tk.QuantLinear]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, tk.QuantLinear)}


def compare(stage: str, model: Any, expected: torch.Tensor, tolerance: float = 0.0) -> None:
    """With a tolerance, the median token is judged: in a random mixture, rounding sends a few to other experts."""
    by_token = (logits(model) - expected).abs().amax(-1)
    apart = float(by_token.median() if tolerance else by_token.max())
    if not apart <= tolerance * expected.abs().max():
        raise AssertionError(f"{stage}: the logits differ by {apart:.3g}, of at most {expected.abs().max():.3g}")


def compare_with_float(stage: str, model: Any, plain: Any) -> None:
    """`plain` is the model before quantizing."""
    plain = copy.deepcopy(plain)
    for name, layer in quantized_layers(model).items():
        linear = plain.get_submodule(name)
        rounded = tk.quantize(matrix_of(linear, linear.weight), **OPTIONS).dequantize()
        if not torch.equal(layer.weight.dequantize(), rounded):
            raise AssertionError(f"{stage}: {name} is not its float weight, rounded")
    for name, layer in quantized_layers(model).items():
        linear = plain.get_submodule(name)
        linear.weight = torch.nn.Parameter(matrix_of(linear, layer.weight.dequantize()).contiguous())
    for path, module in model.named_modules():
        for name, view in views(module):
            weight = stack_of(module, plain.get_parameter(f"{path}.{name}"))
            weight.copy_(tk.quantize(weight, **OPTIONS).dequantize())
            if not torch.equal(stack_of(module, view), weight):
                raise AssertionError(f"{stage}: {path}.{name} is not its float weight, rounded")
    compare(stage, model, logits(plain), ROUNDING)


@contextmanager
def unregistered() -> Iterator[None]:
    """transformers as it is in a process that has never imported our quantizer."""
    quantizers, implementations = AUTO_QUANTIZATION_CONFIG_MAPPING, ExpertsInterface._global_mapping
    unguarded = staticmethod(transformers.PreTrainedModel._finalize_model_loading.__wrapped__)
    with (
        mock.patch.dict(quantizers),
        mock.patch.dict(implementations),
        mock.patch.object(transformers.PreTrainedModel, "_finalize_model_loading", unguarded),
    ):
        del quantizers["tir_kernels"], implementations["tir_kernels"]
        yield


@torch.no_grad()
def check(family: str, folder: Path) -> int:
    """The number of layers that were quantized. Raises `NotSmall`, or whatever went wrong."""
    built = build(family, torch.float16)
    options = {"dtype": torch.float16, "attn_implementation": "eager"}

    def load(name: str, **more: Any) -> Any:
        return auto_class(family).from_pretrained(folder / name, **options, **more)

    try:  # loading puts some modules in float32, so the loaded model is the one to compare with
        built.save_pretrained(folder / "float")
        plain = load("float")
        compare("without quantizing", plain, logits(built), ROUNDING)
    except Exception as error:
        raise NotSmall(f"{family}: transformers cannot save and load it: {error}") from error

    model = tk.quantize_model(copy.deepcopy(plain), **OPTIONS)
    if not (layers := quantized_layers(model)):
        return 0
    compare_with_float("after loading", model, plain)
    expected = logits(model)
    model.save_pretrained(folder / "quantized")
    compare("saved", load("quantized"), expected)
    loaded = tk.load_quantized(folder / "quantized")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_dtype=False)

    tk.quantize_model(built, **OPTIONS).save_pretrained(folder / "never loaded")
    compare("saved, of a model made from its config", load("never loaded"), logits(built), ROUNDING)

    direct = load("float", quantization_config=tk.QuantizationConfig(**OPTIONS))
    compare_with_float("while loading", direct, plain)
    direct.save_pretrained(folder / "direct")
    compare("while loading, then saved", load("direct"), logits(direct))

    with unregistered():
        try:
            load("quantized", ignore_mismatched_sizes=True)
        except ValueError as error:
            if "tir_kernels" in str(error):
                return len(layers)
            raise
    raise AssertionError("unregistered: the folder loaded, with random layers")


def verdict(family: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            layers = check(family, Path(folder))
            result, detail = "same" if layers else "no layer to quantize", f"{layers} layers"
        except NotSmall as error:
            result, detail = "not small", str(error)
        except Exception as error:
            result, detail = "FAILED", f"{type(error).__name__}: {error}"
    return {"family": family, "result": result, "detail": " ".join(detail.split())[:300]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="by default, all")
    parser.add_argument("--journal", type=Path, help="a file of results; a later run repeats only its failures")
    options = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()

    lines = options.journal.read_text().splitlines() if options.journal and options.journal.exists() else []
    rows = {row["family"]: row for row in map(json.loads, lines)}
    wanted = options.families or families()
    for family in wanted:
        if family not in rows or rows[family]["result"] == "FAILED":
            rows[family] = verdict(family)
            print(*rows[family].values(), sep=": ", flush=True)
            if options.journal:
                with options.journal.open("a") as journal:
                    print(json.dumps(rows[family]), file=journal)
    counts = Counter(rows[family]["result"] for family in wanted)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    raise SystemExit(counts["FAILED"] > 0)


if __name__ == "__main__":
    main()
