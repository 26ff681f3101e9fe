"""A division by an argument becomes a multiplication, which has to give C's quotient for every 32-bit number."""

import pytest
import torch
from tvm import tirx
from tvm.ir import Call, Var
from tvm.script.ir_builder import tirx as T

from tests.simulator import Emulated
from tir_kernels.compiler.emit import emit
from tir_kernels.definitions import blocks
from tir_kernels.lowering.divisions import divide_by_reciprocals
from tir_kernels.lowering.ir import find, mentions, sequence
from tir_kernels.lowering.launch import Launch
from tir_kernels.specs import DivideKeys, Kernel, RowsConfig

COUNT = 128
LEAST, GREATEST = -(2**31), 2**31 - 1


def division():
    """Rows of Out: each number's quotient, its remainder, and the quotient of two arguments."""
    with blocks.kernel("division") as builder:
        Numbers, Out = blocks.tensor("Numbers", (COUNT,), "int32"), blocks.tensor("Out", (3, COUNT), "int32")
        first, divisor = blocks.scalar("first", "int32"), blocks.scalar("divisor", "int32")
        with blocks.tiles(1) as _:
            named = blocks.let("named", divisor)
            formulas = (
                lambda _, j: T.truncdiv(Numbers[j], named),
                lambda _, j: T.truncmod(Numbers[j], divisor),
                lambda _, j: T.truncdiv(first, divisor),
            )
            for row, formula in enumerate(formulas):
                blocks.store("out", (1, COUNT), Out, lambda _, j, row=row: (True, (row, j)), formula)
    return builder.get()


@pytest.fixture(scope="module")
def divide():
    source = emit(Kernel(DivideKeys("float32"), RowsConfig(1, COUNT), "sm_80"), division())
    assert "= quotient(" in source
    return Emulated(source)["main"]


@pytest.mark.parametrize("divisor", [1, -1, 2, 3, -7, 641, 2**16 + 1, 2**30 + 1, GREATEST, -GREATEST, LEAST])
def test_quotients_and_remainders_are_exact(divide, divisor):
    multiples = torch.randint(LEAST, GREATEST, (40,)) // divisor * divisor
    ends = torch.tensor([0, 1, -1, GREATEST, GREATEST - 1, LEAST, LEAST + 1, divisor])
    numbers = torch.cat([ends, multiples - 1, multiples, multiples + 1]).clamp(LEAST + (divisor == -1), GREATEST)
    out = torch.zeros(3, COUNT, dtype=torch.int32)
    divide(numbers.int(), out, -GREATEST, divisor)
    assert out[0].tolist() == numbers.div(divisor, rounding_mode="trunc").tolist()
    assert out[1].tolist() == numbers.fmod(divisor).tolist()
    assert out[2, 0] == torch.tensor(-GREATEST).div(divisor, rounding_mode="trunc")


@pytest.mark.parametrize("divisor", [0, -1])
def test_the_host_does_not_trap_on_a_division_that_has_no_result(divide, divisor):
    out = torch.ones(3, COUNT, dtype=torch.int32)
    divide(torch.zeros(COUNT, dtype=torch.int32), out, LEAST, divisor)
    assert not out[:2].any()


@pytest.mark.parametrize("is_peeled_first", [True, False])
def test_a_variable_that_a_peeled_step_binds_again_is_not_taken_for_the_hosts(is_peeled_first):
    """The peeled step's value depends on the arguments alone, and the loop's does not."""
    size, divisor, step, position = (Var(name, "int32") for name in ("size", "divisor", "step", "position"))
    use = tirx.Evaluate(tirx.Div(position, divisor))
    loop = tirx.For(step, 0, size, tirx.ForKind.SERIAL, sequence([tirx.Bind(position, size + step), use]))
    peeled = tirx.IfThenElse(size > 0, sequence([tirx.Bind(position, size), use]), None)
    body = sequence([peeled, loop] if is_peeled_first else [loop, peeled])
    (lowered,) = find(divide_by_reciprocals(body, Launch([], COUNT), [size, divisor]), tirx.For)
    (quotient,) = find(lowered, Call)
    assert mentions(quotient, {position})
