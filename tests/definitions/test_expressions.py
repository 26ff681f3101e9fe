"""Each operation of a traced formula, compiled by LLVM, against PyTorch's own."""

import operator
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.nn.functional as F
import tvm
from tvm import tirx

from tir_kernels.compiler.link import link_cpu
from tir_kernels.compiler.parameters import with_parameters
from tir_kernels.definitions import blocks
from tir_kernels.definitions.expressions import Captured, Function, convert
from tir_kernels.lowering.variables import in_memory
from tir_kernels.ops.tracer import Captures, kernel_arguments, trace
from tir_kernels.runtime.launchers import load_module
from tir_kernels.specs.expression import MATHEMATICS, parse

BOUNDS = (-1000, 1000)
TABLES = {
    dtype: (torch.randn(3, 7, generator=torch.Generator().manual_seed(0)) * 50).to(dtype)
    for dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float64)
}
ON_REALS = [
    *(lambda x, y, name=name: getattr(torch, name)(x) for name in MATHEMATICS),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow),
    *(torch.fmod, torch.atan2, torch.maximum, torch.minimum, torch.clamp_min, torch.clamp_max, operator.ne),
    *(lambda x, y, f=f: f(x) for f in (F.relu, F.silu, F.gelu, F.softplus, F.hardtanh, torch.isnan, abs)),
    lambda x, y: 1 - x / 3 + 2 / y + x**2 - x**1.5,
    lambda x, y: torch.where((x > 0) & ~(y <= 1), x, -torch.inf),
    lambda x, y: x.to(torch.float16).float() + y.clamp(-1, 2.5).long(),
]
ON_INTEGERS = [
    *(operator.add, operator.mul, operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
    *(operator.floordiv, operator.mod, torch.fmod, operator.le, torch.maximum),
    *(lambda i, j, n=n: i // n * 1000 + i % n for n in (1, 3, 7, 128, 2**29, -5, 2**40)),
    lambda i, j: torch.div(i, j, rounding_mode="trunc") - abs(~i),
    lambda i, j: (i * 1103515245 + j) * 12345 % 1009,  # passes 32 bits
    lambda i, j: i.to(torch.int32) * 123456789 + (i * j).to(torch.int8) + (j + 3).to(torch.uint8),  # these wrap
    lambda i, j: (i % 5) ** (j % 9) + i**4,
    lambda i, j: ((i > 0) ^ (j > 0)) + (i == j),
    *(lambda i, j, table=table: table[i % 6 - 3][j % 14 - 7] for table in TABLES.values()),
    lambda i, j: TABLES[torch.int16].T[TABLES[torch.int32][0, i % 7] % 7, -1],
]


def compiled(formulas, inputs, bounds=None):
    """The results of all the formulas, in float64. TVM's time grows faster than a kernel, so each has only a few."""
    return torch.cat([in_one_kernel(formulas[n : n + 12], inputs, bounds) for n in range(0, len(formulas), 12)])


def in_one_kernel(formulas, inputs, bounds):
    captures, dtype = Captures(torch.device("cpu")), str(inputs[0].dtype).removeprefix("torch.")
    texts = [trace(formula, "formula", (dtype, dtype), "float64", captures) for formula in formulas]
    count, out = len(inputs[0]), torch.empty(len(formulas), len(inputs[0]), dtype=torch.float64)
    with blocks.kernel("formulas") as builder:
        captured = Captured()
        functions = [Function(parse(text), captured, input_bounds={0: bounds, 1: bounds}) for text in texts]
        X, Y = (blocks.tensor(name, (count,), dtype) for name in "XY")
        Out = blocks.tensor("Out", out.shape, "float64")
        for row, function in enumerate(functions):
            place, value = (lambda i, n=row: (True, (n, i))), (lambda i, f=function: convert(f(X[i], Y[i]), "float64"))
            blocks.store("out", (count,), Out, place, value)
    named = kernel_arguments(texts, captures.tensors, captures.numbers) | {"X": inputs[0], "Y": inputs[1], "Out": out}
    kernel = builder.get()
    with TemporaryDirectory() as folder:
        code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        tirx.build(tvm.IRModule({"main": in_memory(kernel)}), target="llvm").write_to_file(str(code))
        library.write_bytes(link_cpu(with_parameters(code.read_bytes(), [each.name for each in kernel.params])))
        module = load_module(library)
    module.function(*map(named.get, module.parameters))
    return out


def test_operations_on_floats_mean_what_pytorchs_do():
    values = torch.tensor([-7.5, -2.5, -1.0, -0.3, 0.0, 0.1, 0.5, 1.0, 1.5, 3.0, 30.0, torch.nan])
    x, y = (each.contiguous() for each in torch.cartesian_prod(values, values).T)
    for n, (formula, actual) in enumerate(zip(ON_REALS, compiled(ON_REALS, (x, y)), strict=True)):
        torch.testing.assert_close(actual.float(), formula(x, y).float(), equal_nan=True, msg=f"{n}: {{}}".format)


@pytest.mark.parametrize(
    "bounds", [BOUNDS, pytest.param(None, marks=pytest.mark.exhaustive)], ids=["32 bits", "64 bits"]
)
def test_operations_on_integers_mean_what_pytorchs_do(bounds):
    values = torch.tensor([-1000, -129, -128, -7, -1, 1, 2, 3, 7, 63, 64, 127, 128, 1000])
    i, j = (each.contiguous() for each in torch.cartesian_prod(F.pad(values, (0, 1)), values).T)
    for n, (formula, actual) in enumerate(zip(ON_INTEGERS, compiled(ON_INTEGERS, (i, j), bounds), strict=True)):
        expected = torch.stack([formula(*pair) for pair in zip(i, j, strict=True)]).double()
        assert torch.equal(actual, expected), f"formula {n}"


def test_an_index_out_of_range_gives_the_last_element_and_a_division_by_zero_does_not_trap():
    table = torch.tensor([torch.nan, 1.0, 2.0, 3.0, torch.nan])[1:4]
    i = torch.tensor([-(2**63), -(2**32), -4, -3, 0, 2, 3, 2**31, 2**32, 2**63 - 1])
    read, _ = compiled([lambda i, j: table[i], lambda i, j: i // j + i % j], (i, torch.tensor([-1, 0] * 5)))
    assert read.tolist() == [3, 3, 3, 1, 1, 3, 3, 3, 3, 3]
