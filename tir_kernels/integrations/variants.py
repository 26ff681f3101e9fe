"""New kinds of attention, defined by a user's program."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from tir_kernels.ops import checks
from tir_kernels.ops.attention.entries import Result, checked_attention
from tir_kernels.ops.attention.options import Options
from tir_kernels.ops.library import needs_gradient
from tir_kernels.ops.replay import replayed


def attention_variant(formula: Callable[..., Any]) -> Callable[..., Result]:
    """`attention` with formula(query position, key position, *values of the head) added to each score. Needs TVM.

    The formula is called once, on TensorIR variables. The function that comes back takes the query, the keys, the
    values, then an [H] tensor for each value of a head, and `attention`'s options.
    """
    from tir_kernels.definitions.attention.formulas import define

    name, value_names = define(formula)

    def checked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, return_lse: bool, *rest: Any) -> Result:
        values, options = rest[: len(value_names)], rest[len(value_names) :]
        checks.tensor("query", query, checks.FLOATS)
        for value_name, x in zip(value_names, values, strict=True):
            checks.tensor(value_name, x, checks.FLOATS, query)
            checks.shape(value_name, x, x.shape == query.shape[1:2], "have one value for each query head")
            if needs_gradient(x):
                raise ValueError(f"{value_name} requires a gradient, which a formula's values do not get: detach it")
        columns = [x.float()[:, None] for x in values]
        table = torch.cat(columns, 1) if len(columns) > 1 else columns[0] if columns else None
        return checked_attention(query, key, value, mask, return_lse, *options, name, table)

    @wraps(formula, assigned=("__module__", "__name__", "__qualname__", "__doc__"), updated=())
    def variant(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *values: Tensor,
        mask: Tensor | None = None,
        return_lse: bool = False,
        **options: Any,
    ) -> Result:
        if len(values) != len(value_names):
            raise TypeError(f"{len(values)} tensors follow value; there must be one for each of {list(value_names)}")
        if unknown := [option for option in options if option not in Options._fields[:-2]]:
            raise TypeError(f"{unknown[0]} is given; the options are those of tk.attention")
        return replayed(checked, query, key, value, mask, return_lse, *values, *Options(**options)[:-2])

    del variant.__wrapped__  # its signature is not the formula's
    return variant
