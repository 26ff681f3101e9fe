"""The options of quantizing while loading. Naming the class does not import transformers; making one does."""

from collections.abc import Iterable
from typing import Any

from tir_kernels.ops.fp8_linear import check_fp8_activations
from tir_kernels.quantization.checks import Bits, GroupSize, read_options
from tir_kernels.quantization.selection import HEAD, read_skip

FIELDS = ("bits", "group_size", "symmetric", "skip", "format", "fp8_activations")
SAVED_IF_SET = ("format", "fp8_activations")  # so that a release from before these can read an entry that lacks them


class QuantizationConfig:
    """For `from_pretrained(name, quantization_config=...)`. Making one registers the quantizer with transformers.

    `bits`, `group_size`, `symmetric` and `format` are those of `quantize`. `skip` holds names or globs of modules to
    leave, beside the output heads and the routers. An empty list leaves not even those. `fp8_activations` is that of
    `quantize_model`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "QuantizationConfig":
        # transformers wants an instance of its own base class, which the registered subclass adds.
        from tir_kernels.integrations.transformers import quantizer

        return object.__new__(quantizer.QuantizationConfig if cls is QuantizationConfig else cls)

    def __init__(
        self,
        bits: Bits = ...,
        group_size: GroupSize = ...,
        symmetric: bool = True,
        skip: Iterable[str] | None = None,
        *,
        format: str | None = None,
        fp8_activations: bool = False,
    ) -> None:
        self.bits, self.group_size, self.symmetric, self.format = read_options(bits, group_size, symmetric, format)
        check_fp8_activations(fp8_activations, self.format, self.group_size)
        self.fp8_activations = fp8_activations
        self.skip = None if skip is None else read_skip(skip)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizationConfig) and all(getattr(self, x) == getattr(other, x) for x in FIELDS)

    def entries_to_skip(self) -> list[str]:
        """As `quantize_model` takes them."""
        return [] if self.skip == [] else [HEAD, *(self.skip or ())]
