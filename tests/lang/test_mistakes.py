"""A definition that would be wrong is refused by its cause, before anything is compiled."""

import pytest
import torch

from tir_kernels import lang

SHAPE = 16, 32
X = torch.empty(40, 64, dtype=torch.float16, device="meta")


def changes_what_the_scan_does_not_carry(x, y, m):
    sums = lang.zeros(SHAPE)
    with lang.scan(2):
        sums.update(lambda i, j: sums[i, j] + 1)


def uses_a_tile_after_its_scan(x, y, m):
    with lang.scan(2):
        tile = x.load((0, 0), SHAPE)
    y.store((0, 0), SHAPE, lambda i, j: tile[i, j])


def reads_past_a_tile(x, y, m):
    tile = x.load((0, 0), SHAPE)
    y.store((0, 0), SHAPE, lambda i, j: tile[i, j + 1])


def reads_what_another_thread_holds(x, y, m):
    tile = lang.compute(SHAPE, lambda i, j: x[i, j])
    y.store((0, 0), SHAPE, lambda i, j: tile[15 - i, j])


def loads_too_much(x, y, m):
    tiles = [x.load((n, 0), (256, 256)) for n in range(2)]
    y.store((0, 0), SHAPE, lambda i, j: tiles[0][i, j] + tiles[1][i, j])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, y, m: None, "never stores its output y"),
        (lambda x, y, m: x.load((0, m), SHAPE), "may not be a multiple of 8"),
        (lambda x, y, m: x.load((0,), SHAPE), "takes 2 indices"),
        (lambda x, y, m: x.load((m / 2, 0), SHAPE), "divide with //"),
        (lambda x, y, m: x.load((0, 0), (10, 32)), "multiples of 16"),
        (lambda x, y, m: y.load((0, 0), SHAPE), "y is an output"),
        (lambda x, y, m: x.store((0, 0), SHAPE, lambda i, j: 0.0), "x is an input"),
        (lambda x, y, m: lang.product(x.load((0, 0), SHAPE), x.load((0, 0), SHAPE)), r"is a \.T missing"),
        (lambda x, y, m: lang.product(x.load((0, 0), SHAPE), lang.zeros(SHAPE).T), "one floating dtype"),
        (lambda x, y, m: y.store((0, 0), SHAPE, lambda i, j: 1.0 if i == j else 0.0), r"use lang\.where"),
        (lambda x, y, m: y.store((0, 0), SHAPE, lambda i, j: lang.zeros(SHAPE)[i, j]), "do that before it"),
        (lambda x, y, m: x.load((lang.zeros(SHAPE)[0, 0].astype("int32"), 0), SHAPE), "is read from a tile"),
        (lambda x, y, m: x.lode, r"line \d+, in <lambda>: AttributeError"),
        (lambda x, y, m: x[0, 0] & 1, r"line \d+, in <lambda>: & .* are given a float"),
        (lambda x, y, m: x[0, 0] / 0, "divided by the constant 0"),
        (lambda x, y, m: x[0, 0].astype(int), "takes the name of a tensor's dtype"),
        (lambda x, y, m: range(x.shape[0]), r"are symbols, .* lang\.scan to loop"),
        (lambda x, y, m: x.load((0, 0), SHAPE) @ x.load((0, 0), SHAPE).T, "a whole tile or tensor"),
        (lambda x, y, m: y.store((0, 0), SHAPE, lambda i, j: lang.exp(x)), "a whole tile or tensor"),
        (lambda x, y, m: y.store((0, 0), SHAPE, lambda i, j: None), "a NoneType is used as one element"),
        (lambda x, y, m: y.store((0, 0), SHAPE, lang.zeros(SHAPE)), "a formula is a function"),
        (changes_what_the_scan_does_not_carry, "does not carry it"),
        (uses_a_tile_after_its_scan, "used after it"),
        (reads_past_a_tile, "may lie outside"),
        (reads_what_another_thread_holds, "another thread holds"),
        (loads_too_much, "bytes of shared memory"),
    ],
)
def test_wrong_definition(body, message):
    @lang.kernel("x[M, N] -> y[M, N]", lang.row_tiling())
    def mistaken(config, x, y):
        with lang.grid(3) as m:
            body(x, y, m)

    with pytest.raises(RuntimeError, match=message):
        mistaken.source("cuda", X)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("x[M, N]", "inputs -> outputs"),
        ("x[M, N] -> y[M, P]", "size P, which no input has"),
        ("x[M, N] -> y[*M, N]", r"\*M, which no input has"),
        ("x[M, N] -> x[M, N]", "names x twice"),
        ("x[M, N]: float64 -> y[M, N]", "dtype float64"),
        ("x[M, N], alpha -> y[M, N]", "alpha: float"),
        ("x[M, 2 * N] -> y[M]", "must be 1 to 5 names"),
        ("x[M]; rm -> y[M]", "is no argument"),
        ("x[M, N] -> y: float", "must be a tensor"),
        ("x[M, N], w[N] -> y[M, N]", "must take config, x, w, y"),
    ],
)
def test_wrong_signature(signature, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lang.kernel(signature, lang.row_tiling(), name="mistaken")(lambda config, x, y: None)


@pytest.mark.parametrize(("name", "message"), [("gemm", "built-in"), ("../up", "lower-case letters")])
def test_wrong_name(name, message):
    with pytest.raises(ValueError, match=message):
        lang.kernel("x[M] -> y[M]", lang.row_tiling(), name=name)(lambda config, x, y: None)


def test_tiling_must_name_the_signatures_sizes():
    with pytest.raises(ValueError, match="goes by the size K"):
        lang.kernel("x[M, N] -> y[M, N]", lang.gemm_tiling())
