"""One attention problem as the operators receive it, and as the kernels want it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.checks import NAMES
from tir_kernels.ops.tensors import in_vectors, one_pass
from tir_kernels.specs.attention import HEAD_DIMS, WIDEST_IN_ONE_WARP

UNBOUNDED = 2 * checks.LONGEST  # a side of the band that excludes no key

# The operators' leading arguments, in the order of `Problem`.
SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, Tensor? seed, Tensor? head_values, "
    "Tensor? first, Tensor? second, str layout, SymInt longest_query, SymInt longest_key, float scale, "
    "SymInt before, SymInt after, bool bottom_right, float softcap, float dropout_p, str? formula"
)


class Problem(NamedTuple):
    """Queries, keys and values have four dimensions. Query i sees keys from `before` its diagonal to `after` it."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # four dimensions, each whole or 1
    sinks: Tensor | None  # float32
    seed: Tensor | None  # of dropout
    head_values: Tensor | None  # float32 [H, values], for the formula
    first: Tensor | None  # "varlen": the queries' offsets; "cache" and "paged": the lengths
    second: Tensor | None  # "varlen": the keys' offsets; "paged": the table of pages
    layout: str
    longest_query: int
    longest_key: int
    scale: float  # positive
    before: int
    after: int
    bottom_right: bool
    softcap: float  # 0 for none
    dropout_p: float
    formula: str | None

    @classmethod
    def split(cls, arguments: Sequence[Any]) -> tuple["Problem", Sequence[Any]]:
        """The problem that an operator's arguments begin with, and the arguments after it."""
        return cls._make(arguments[: len(cls._fields)]), arguments[len(cls._fields) :]

    @property
    def sizes(self) -> tuple[int, ...]:
        """What the choice of a kernel goes by: B, H, Hkv, L and S."""
        batches = len(self.query) if self.first is None else len(self.first) - (self.layout == "varlen")
        return batches, self.query.shape[1], self.key.shape[1], self.longest_query, self.longest_key

    @property
    def is_empty(self) -> bool:
        """Whether no query has a key."""
        return 0 in self.sizes or not self.key.numel()

    @property
    def mask_by_row(self) -> bool:
        return self.mask is not None and self.key.shape[2] > 1 and (self.mask.shape[3] == 1 or self.mask.stride(3) == 0)

    def count_scores(self, query_offsets: Tensor | None = None) -> int:
        """Over all heads, hidden ones included, as PyTorch counts them. It reads lengths that are on the device."""
        batches, heads, _, queries, keys = self.sizes
        if self.first is None or type(self.first) is not Tensor or self.first.is_meta:  # no lengths to read
            return batches * heads * queries * keys
        if self.second is not None and self.layout == "varlen":
            return heads * int((self.first.diff().long() * self.second.diff()).sum())
        each = queries if query_offsets is None else query_offsets.diff()
        return heads * int((self.first.clamp(0, keys).long() * each).sum())

    @property
    def has_shared_values(self) -> bool:
        """Whether the values are a view of the keys' first columns, as in latent attention. Only wide heads gain."""
        key, value = self.key, self.value
        is_view = value.data_ptr() == key.data_ptr() and value.stride() == key.stride()
        return is_view and value.shape[3] <= key.shape[3] > WIDEST_IN_ONE_WARP

    def features(self) -> tuple[Any, ...]:
        """The fields of `AttentionFeatures`."""
        query, mask = self.query, None if self.mask is None else NAMES[self.mask.dtype]
        dims = (next(dim for dim in HEAD_DIMS if dim >= x.shape[3]) for x in (query, self.value))
        extras = self.mask_by_row, self.softcap > 0, self.seed is not None, one_pass(query), self.formula
        return NAMES[query.dtype], *dims, self.layout, mask, *extras

    def arguments(self, shared_values: bool = False) -> dict[str, Any]:
        """What the forward and the backward kernels all take."""
        checks.lengths("the batch, the heads and the lengths", *self.sizes, self.query.shape[2], self.key.shape[2])
        named: dict[str, Any] = {"Q": in_vectors(self.query), "K": in_vectors(self.key)}
        named["V"] = None if shared_values else in_vectors(self.value)
        named |= {"scale": self.scale, "before": self.before, "after": self.after, "corner": int(self.bottom_right)}
        named |= {"cap": self.softcap or None, "HeadValues": self.head_values}
        if self.layout == "varlen":
            named |= {"QOffsets": self.first, "KOffsets": self.second}
            named |= {"longest_L": self.longest_query, "longest_S": self.longest_key}
        else:
            named |= {"Lengths": self.first, "Table": self.second}
        if self.mask is not None:
            mask = self.mask.view(torch.uint8) if self.mask.dtype == torch.bool else self.mask
            named["Mask"] = (mask if self.mask_by_row else in_vectors(mask)).expand(*self.query.shape[:3], -1)
        if self.seed is not None:
            kept, threshold = 1 - self.dropout_p, min(round(self.dropout_p * 2**32), 2**32 - 1)
            named |= {"Seed": self.seed, "threshold": threshold, "keep_gain": 1 / kept if kept else 0.0}
        return named


FIRST_SCALAR = Problem._fields.index("layout")  # the fields before it are tensors


def empty_like_heads(x: Tensor, width: int, by_token: bool = False) -> Tensor:
    """[B, H, L, width]. If x has its heads side by side in memory, so has this: the model's transpose is then free."""
    B, H, L, _ = x.shape
    if by_token or 0 < x.stride(1) < x.stride(2):
        return x.new_empty_strided((B, H, L, width), (L * H * width, width, H * width, 1))
    return x.new_empty((B, H, L, width))
