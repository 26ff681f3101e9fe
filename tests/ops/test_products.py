"""`matmul`, `linear` and `addmm`. Sizes are multiples of 8 unless alignment is the subject: it is part of a spec."""

import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, F32, framed, randn, shifted, transposed
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_linear, assert_matches, assert_one_tf32_pass
from tir_kernels.bench import reference

M, N, K = 136, 72, 200


def operands(device, layout="NT", m=M, n=N, k=K, **options):
    """A[M, K] and B[K, N], each stored transposed where `layout` has a T."""
    pair = randn(device, m, k, **options), randn(device, k, n, **options)
    return [transposed(x) if letter == "T" else x for x, letter in zip(pair, layout, strict=True)]


def assert_matmul(a, b):
    return assert_matches(tk.matmul, torch.matmul, a, b)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["NT", "NN", "TN", "TT"])
def test_four_transposes(device, layout):
    assert_matmul(*operands(device, layout, grad=True))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_other_dtypes(device, dtype):
    assert_matmul(*operands(device, m=131, n=67, dtype=dtype))


@native
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_gradients_in_other_dtypes(device, dtype):
    assert_matmul(*operands(device, dtype=dtype, grad=True))


@gpu_only
@pytest.mark.parametrize("layout", ["NT", "NN", "TN", "TT"])
def test_more_tiles_than_multiprocessors(device, layout):
    assert_matmul(*operands(device, layout, 2312, 3080, 1096))


@pytest.mark.parametrize("k", [8, 32, 64, 72, 128, 136])
def test_fewer_steps_than_stages(device, k):
    assert_matmul(*operands(device, m=67, n=35, k=k))


def test_views_with_nan_all_round(device):
    assert_linear(framed(randn(device, 131, K)), framed(randn(device, 67, K)))


@pytest.mark.sanitize
@pytest.mark.parametrize("k", [203, 202], ids=["2 bytes", "4 bytes"])
def test_unaligned_rows(device, k):
    """cp.async cannot copy 2-byte rows, so those take the main loop through registers."""
    assert_matmul(*operands(device, m=131, n=67, k=k))


@native
@pytest.mark.parametrize(("dtype", "size", "grad"), [(F16, 67, True), (F16, 68, False), (F32, 67, False)])
def test_unaligned_in_every_dimension(device, dtype, size, grad):
    assert_matmul(*operands(device, "NT", size + 64, size, size + 136, dtype=dtype, grad=grad))


@native
@pytest.mark.parametrize("elements", [(1, 0), (8, 8)], ids=str)
def test_storage_offsets(device, elements):
    assert_linear(shifted(randn(device, M, K), elements[0]), shifted(randn(device, N, K), elements[1]))


@native
@pytest.mark.parametrize(
    "stored",
    [lambda x: x.repeat_interleave(2, 1)[:, ::2], lambda x: x[:1].expand_as(x), lambda x: x[:, :1].expand_as(x)],
    ids=["every other element", "stride 0 down", "stride 0 across"],
)
def test_any_strides(device, stored):
    assert_matmul(*(stored(x) for x in operands(device, "NN", grad=True)))


def test_batches(device):
    assert_matmul(randn(device, 3, 40, 72, grad=True), randn(device, 3, 72, 24, grad=True))


@native
@pytest.mark.parametrize(
    "shapes",
    [
        ((72,), (72,)),
        ((72,), (72, 24)),
        ((40, 72), (72,)),
        ((72,), (2, 3, 72, 24)),
        ((2, 3, 40, 72), (72,)),
        ((2, 3, 40, 72), (72, 24)),
        ((40, 72), (2, 3, 72, 24)),
        ((2, 1, 40, 72), (3, 72, 24)),
        ((2, 1, 4, 40, 72), (1, 3, 1, 72, 24)),
    ],
    ids=str,
)
def test_matmuls_rules_for_vectors_and_broadcasting(device, shapes):
    vectors = min(map(len, shapes)) == 1
    assert_matmul(*(randn(device, *shape, grad=not vectors) for shape in shapes))


@native
def test_gradients_of_a_matrix_by_a_vector(device):
    assert_matmul(randn(device, 2, 40, 72, grad=True), randn(device, 72, grad=True))


@native
def test_batches_whose_dimensions_do_not_merge(device):
    assert_matmul(*(transposed(randn(device, 2, 3, *shape, grad=True), 1, 2) for shape in ((40, 72), (72, 24))))


@native
@pytest.mark.parametrize("asked", [0, 1, 2], ids=["input", "weight", "bias"])
def test_only_one_gradient(device, asked):
    inputs = [randn(device, M, K), randn(device, N, K), randn(device, N)]
    inputs[asked].requires_grad_()
    assert_linear(*inputs)


@native
@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 8)], ids=str)
def test_linear_with_any_leading_dimensions(device, leading):
    assert_linear(randn(device, *leading, K, grad=True), randn(device, N, K), randn(device, N, grad=True))


@pytest.mark.sanitize
def test_fused_bias_and_activation(device):
    assert_linear(randn(device, 131, K), randn(device, 67, K, scale=0.1), randn(device, 67), activation="gelu")


@native
@pytest.mark.parametrize(("activation", "bias"), [(None, True), ("relu", True), ("gelu", True), ("silu", False)])
def test_gradients_through_activations(device, activation, bias):
    x, weight = randn(device, M, K, grad=True), randn(device, N, K, grad=True, scale=0.1)
    assert_linear(x, weight, randn(device, N, grad=True) if bias else None, activation=activation)


@native
def test_gelu_in_float32(device):
    """Through the identity, so that only the activation's error counts: the tanh form of GELU would show."""
    x = torch.linspace(-6, 6, M * N, device=device).view(M, N)
    assert_linear(x, torch.eye(N, device=device), activation="gelu")


@native
def test_activation_far_from_zero(device):
    assert_linear(randn(device, M, K, scale=100), randn(device, N, K), activation="silu")


@pytest.mark.sanitize
def test_addmm(device):
    inputs = randn(device, 131, 67), *operands(device, m=131, n=67)
    assert_matches(tk.addmm, torch.addmm, *inputs, beta=-3.0, alpha=0.25)


@native
@pytest.mark.parametrize("shape", [(M, N), (N,), (1, N), (M, 1)], ids=str)
@pytest.mark.parametrize("factors", [{}, {"beta": 0.5, "alpha": -2}], ids=str)
def test_addmm_broadcasts_and_differentiates(device, shape, factors):
    assert_matches(tk.addmm, torch.addmm, randn(device, *shape, grad=True), *operands(device, grad=True), **factors)


@native
@pytest.mark.parametrize("stored", [transposed, lambda x: shifted(x, 1), lambda x: x[0, 0]], ids=["T", "odd", "scalar"])
def test_addmm_source_in_any_layout(device, stored):
    assert_matches(tk.addmm, torch.addmm, stored(randn(device, M, N, scale=10)), *operands(device))


def test_addmm_with_beta_0_ignores_nan(device):
    source = torch.full((M, N), torch.nan, dtype=F16, device=device)
    assert_matches(lambda a, b: tk.addmm(source, a, b, beta=0, alpha=2), lambda a, b: 2 * (a @ b), *operands(device))


@pytest.mark.parametrize(("m", "n"), [(5, 19), (33, 8)])
def test_deep_skinny_product(device, m, n):
    assert_matmul(*operands(device, m=m, n=n, k=4104))


@native
def test_split_k_applies_the_epilogue_once(device):
    x, weight = randn(device, 16, 16392), randn(device, 40, 16392, scale=0.01)
    assert_linear(x, weight, randn(device, 40), activation="gelu")
    assert_matches(tk.addmm, torch.addmm, randn(device, 16, 40), x, weight.T, beta=2.0, alpha=0.5)


@native
def test_split_k_repeats_bit_for_bit(device):
    a, b = operands(device, m=24, n=40, k=65536)
    (first,) = assert_matmul(a, b)
    assert all(torch.equal(tk.matmul(a, b), first) for _ in range(3))


@native
def test_float32_stays_accurate_over_a_long_sum(device):
    """Terms of one sign, so that a running sum that truncates would drift."""
    assert_matmul(*(x.abs() for x in operands(device, m=264, n=264, k=4104, dtype=F32)))


@native
def test_one_tf32_pass(device):
    assert_one_tf32_pass(*operands(device, dtype=F32))


@pytest.mark.devices("hopper", "cuda")
@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_one_tf32_pass_rounds_its_operands(device, layout):
    """Cut off, each would lose most of a place. In the other layout, a large product is transposed for wgmma."""
    just_below_one = torch.full((520, 40), 1 - 2.0**-16, device=device)
    a = just_below_one if layout == "NT" else just_below_one.T.contiguous().T
    (out,) = assert_one_tf32_pass(a, a.T)
    assert (out == 40).all()
    assert_one_tf32_pass(torch.randn_like(a), torch.randn_like(a).T)


def test_autocast_casts_float32_operands(device):
    a, b = operands(device, m=131, n=67, dtype=F32)
    with torch.autocast(device.type, F16):
        output = tk.matmul(a, b)
    assert_matches(lambda *_: output, torch.matmul, a.half(), b.half())


@native
def test_autocast_with_mixed_dtypes_and_gradients(device):
    def under_autocast(x, weight, bias):
        with torch.autocast(device.type, BF16):
            return tk.linear(x, weight.float(), bias.float())

    inputs = (randn(device, *shape, dtype=BF16, grad=True) for shape in ((M, K), (N, K), (N,)))
    assert_matches(under_autocast, reference.linear, *inputs)
