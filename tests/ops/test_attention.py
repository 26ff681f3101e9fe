"""`attention`: its shapes, dtypes and options, each forward and backward."""

import numpy
import pytest
import torch

import tir_kernels as tk
from tests.ops.inputs import BF16, F16, F32, framed, qkv, randn, transposed
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_attention, assert_matches, assert_results
from tir_kernels.bench import reference
from tir_kernels.bench.accuracy import evaluate, widen
from tir_kernels.bench.cases.products import matmul_precision


def output_alone(*inputs, **options):
    return reference.attention(*inputs, **options)[0]


@pytest.fixture
def deterministic_results():
    def results(*inputs, **options):
        torch.use_deterministic_algorithms(True)
        try:
            return evaluate(tk.attention, inputs, options)
        finally:
            torch.use_deterministic_algorithms(False)

    return results


@pytest.mark.parametrize(("dtype", "D"), [(F16, 64), (BF16, 128), (F32, 64)])
def test_ragged_lengths(device, dtype, D):
    assert_attention(*qkv(device, 141, 203, D, H=1, dtype=dtype))


def test_views_with_nan_all_round(device):
    assert_attention(*(framed(x) for x in qkv(device, 37, 75, B=2)))


@pytest.mark.parametrize(("L", "S"), [(1, 1), (70, 1), (1, 70), (64, 64), (128, 128), (129, 65)])
def test_lengths_at_the_edges_of_tiles(device, L, S):
    assert_attention(*qkv(device, L, S))


@gpu_only
@pytest.mark.parametrize(("dtype", "D"), [(F16, 64), (BF16, 128), (F16, 256), (F32, 64)])
@pytest.mark.parametrize("causal", [None, "bottom_right"])
def test_more_tiles_than_multiprocessors(device, dtype, D, causal):
    assert_attention(*qkv(device, 1100, 1301, D, B=3, H=12, Hkv=4, dtype=dtype), causal=causal)


@pytest.mark.parametrize("causal", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("L", "S"), [(141, 141), (70, 203), (203, 70)])
def test_causal(device, causal, L, S):
    assert_attention(*qkv(device, L, S, H=1), causal=causal)


@pytest.mark.parametrize(
    ("causal", "window"),
    [(None, (0, 0)), (None, (17, 70)), (None, (None, 5)), ("top_left", (64, 9)), ("bottom_right", (33, None))],
)
def test_window(device, causal, window):
    assert_attention(*qkv(device, 141, 203, H=1), causal=causal, window=window)


@native
@pytest.mark.parametrize("window", [(None, None), (2**31 - 1, 2**31 - 1), (2**40, 3)])
def test_window_wider_than_the_keys(device, window):
    assert_attention(*qkv(device), window=window)


def test_window_that_leaves_rows_with_no_key(device):
    output, lse, *_ = assert_attention(*qkv(device, 203, 40, H=1), window=(10, 0))
    assert not output[:, :, 50:].any() and lse[:, :, 50:].isneginf().all()


@pytest.mark.parametrize(("H", "Hkv"), [(6, 2), (3, 1)])
def test_grouped_query_heads(device, H, Hkv):
    assert_attention(*qkv(device, 37, 70, H=H, Hkv=Hkv), causal="bottom_right")


@pytest.mark.parametrize("scale", [0.0, -0.125, 1.0])
def test_scale(device, scale):
    """A scale of 0 or below must not turn a hidden key's -inf into NaN or +inf."""
    assert_attention(*qkv(device, 37, 75), scale=scale, causal="top_left")


@pytest.mark.sanitize
def test_softcap_with_sinks(device):
    sinks = randn(device, 6, grad=True, scale=3)
    assert_attention(*qkv(device, 37, 75, H=6, Hkv=3), softcap=1.5, sinks=sinks, causal="bottom_right")


@native
@pytest.mark.parametrize(("softcap", "scale"), [(0.5, None), (50.0, None), (5.0, -4.0), (1e4, None)])
def test_softcap_comes_after_the_scale_and_before_the_mask(device, softcap, scale):
    mask = randn(device, 70, 139, scale=3)
    assert_attention(*qkv(device), softcap=softcap, scale=scale, mask=mask)


@native
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("L", "S"), [(70, 139), (2, 1500)])
def test_sinks(device, dtype, L, S):
    """With few queries the keys are split, and the sink must still count once."""
    assert_attention(*qkv(device, L, S, B=2, H=8, Hkv=2), sinks=randn(device, 8, dtype=dtype, grad=True, scale=4))


@native
def test_sinks_that_take_nothing_or_everything(device):
    sinks = torch.tensor([-torch.inf, -200, 200, 0], dtype=F16, device=device)
    output, *_ = assert_attention(*qkv(device, H=4), sinks=sinks)
    assert not output[:, 2].any()


@native
def test_sinks_beside_rows_with_no_key(device):
    sinks = randn(device, 8, grad=True)
    output, *_ = assert_matches(
        tk.attention, output_alone, *qkv(device, 139, 70, H=8), sinks=sinks, causal="bottom_right"
    )
    assert not output[:, :, :69].any()


def test_lse_has_float32_accuracy_for_float16_inputs(device):
    inputs = qkv(device, grad=False)
    _, lse = tk.attention(*inputs, return_lse=True)
    assert lse.dtype == F32
    torch.testing.assert_close(lse.double(), reference.attention(*map(widen, inputs))[1], rtol=0, atol=1e-4)


def test_gradient_through_the_lse_alone(device):
    q, k, v = qkv(device, 37, 75)
    assert_matches(
        lambda *x: tk.attention(*x, return_lse=True)[1], lambda *x: reference.attention(*x)[1], q, k, v.detach()
    )


@pytest.mark.parametrize("asked", ["q", "k", "v", "kv", "qv"])
def test_only_some_gradients(device, asked):
    inputs = [x.requires_grad_(name in asked) for name, x in zip("qkv", qkv(device, 70, 75, Hkv=1), strict=True)]
    assert_attention(*inputs, causal="top_left")


@native
@pytest.mark.parametrize("asked", ["mask", "sinks"])
def test_gradient_of_the_mask_or_the_sinks_alone(device, asked):
    option = randn(device, *{"mask": (70, 139), "sinks": (8,)}[asked], grad=True)
    assert_attention(*qkv(device, H=8, grad=False), **{asked: option})


def test_deterministic_mode_is_right(device, deterministic_results):
    inputs = qkv(device, 141, 203, Hkv=1)
    assert_results(deterministic_results(*inputs, causal="bottom_right"), output_alone, *inputs, causal="bottom_right")


@native
@pytest.mark.parametrize("masked", [False, True])
def test_deterministic_mode_repeats_bit_for_bit(device, deterministic_results, masked):
    length = 2051 if device.type == "cuda" else 203
    inputs = qkv(device, length, length, B=2, H=4, Hkv=2)
    options = {"mask": randn(device, 1, length, grad=True)} if masked else {}
    first, *others = (deterministic_results(*inputs, **options) for _ in range(3))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@native
def test_backward_twice_through_a_retained_graph(device):
    def after_one_backward(*inputs):
        output = tk.attention(*inputs)
        torch.autograd.grad(output.sum(), inputs, retain_graph=True)
        return output

    assert_matches(after_one_backward, output_alone, *qkv(device))


@native
def test_double_backward_raises(device):
    q, k, v = qkv(device)
    with pytest.raises(RuntimeError, match=r"(?i)twice|double backward|second"):
        (dq,) = torch.autograd.grad(tk.attention(q, k, v).square().sum(), q, create_graph=True)
        dq.sum().backward()


@pytest.mark.parametrize("D", [256, 264])
def test_wide_heads(device, D):
    assert_attention(*qkv(device, 70, 75, D, H=1), causal="bottom_right")


@native
@pytest.mark.parametrize(("dtype", "D", "Dv"), [(BF16, 1024, 1024), (F16, 24, 600), (F32, 264, 264)])
def test_widest_and_unequal_heads(device, dtype, D, Dv):
    assert_attention(*qkv(device, 70, 139, D, Dv=Dv, Hkv=1, dtype=dtype), causal="bottom_right")


@pytest.mark.parametrize(("L", "causal"), [(1, None), (3, "bottom_right"), (5, "top_left")])
def test_short_queries_with_long_keys(device, L, causal):
    assert_attention(*qkv(device, L, 1100, H=4, Hkv=1, grad=False), causal=causal)


@native
@pytest.mark.parametrize("L", [1, 7, 16])
def test_short_queries_with_a_mask_a_window_and_gradients(device, L):
    mask = randn(device, 2, 6, L, 2100, grad=True)
    assert_attention(*qkv(device, L, 2100, B=2, H=6, Hkv=2), mask=mask, causal="bottom_right", window=(700, 0))


@native
def test_float32_stays_accurate_over_many_keys(device):
    """Values with a mean, so that a running sum that truncates would drift."""
    q, k, v = qkv(device, 130, 4100, dtype=F32)
    assert_attention(q, k, (v.detach() + 1).requires_grad_())


@native
def test_one_tf32_pass_is_as_accurate_as_float16(device):
    def in_tf32(*inputs):
        with matmul_precision("high"):
            return tk.attention(*(x.float() for x in inputs)).half()

    assert_matches(in_tf32, output_alone, *qkv(device))


@native
def test_autocast(device):
    def under_autocast(q, k, v, mask):
        with torch.autocast(device.type, F16):
            return tk.attention(q.float(), k.float(), v, mask=mask.float())

    assert_matches(under_autocast, output_alone, *qkv(device), mask=randn(device, 70, 139))


def test_tokens_stored_before_heads(device):
    assert_attention(*(transposed(x, 1, 2) for x in qkv(device, 37, 70, B=2, Hkv=1)))


@native
def test_nan_stays_in_its_own_row_or_head(device):
    q, k, v = qkv(device, H=3, grad=False)
    q[0, 0, 5, 7] = k[0, 1, 100, 3] = torch.nan
    output, _ = assert_attention(q, k, v)
    assert output[0].isnan().all(-1).sum(-1).tolist() == [1, 70, 0]


@native
def test_huge_softcap_costs_float32_no_accuracy(device):
    assert_attention(*qkv(device, 70, 70, H=4, dtype=F32, grad=False), softcap=1e9)


@native
def test_numpys_scalars_serve_as_options(device):
    inputs = qkv(device, grad=False)
    actual = tk.attention(*inputs, scale=numpy.float32(0.25), window=(numpy.int64(3), 0))
    assert torch.equal(actual, tk.attention(*inputs, scale=0.25, window=(3, 0)))


@pytest.mark.parametrize(("name", "value"), [("scale", 1e39), ("softcap", 1e39), ("softcap", 1e-40)])
def test_option_beyond_float32_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}; it must be".replace("+", r"\+")):
        tk.attention(*qkv("cpu", grad=False), **{name: value})
