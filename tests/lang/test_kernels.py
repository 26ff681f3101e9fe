"""Users' kernels give their formulas' results, on every back end and wherever PyTorch can call them."""

import pytest
import torch

from examples.own_kernel import gated_gemm
from tests.lang import kernels
from tests.ops.inputs import BF16, F16, F32, framed, randn, transposed
from tests.ops.marks import native
from tests.ops.tolerance import assert_matches, assert_same
from tests.simulator import simulated
from tir_kernels import kinds, lang
from tir_kernels.specs import CARDS


def assert_right(kernel, *inputs):
    return assert_matches(kernel, kernel.declaration.reference(), *inputs)


def gated_inputs(device, M=70, N=136, K=200, dtype=F16):
    return [randn(device, *shape, dtype=dtype, scale=K**-0.25 if K else 1) for shape in ((M, K), (N, K), (N, K))]


@pytest.mark.sanitize
@pytest.mark.parametrize("sizes", [(261, 264, 328), (5, 43, 77)])
def test_gated_gemm(device, sizes):
    assert_right(gated_gemm, *gated_inputs(device, *sizes))


@pytest.mark.parametrize(("card", "arch"), [("A10", "sm_80"), ("A100", "sm_80"), ("H100", "sm_90a")])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_config_of_the_gated_gemm_fits_its_card(card, arch, dtype):
    spec = gated_gemm.declaration.kind.spec_type(dtype)
    found = kinds.kernels_for(spec, CARDS[card], arch)
    assert len(found) > 1 and all(each.config.shared_bytes(spec) <= CARDS[card].shared_bytes for each in found)


def test_two_products_load_their_common_operand_once():
    x, gate, up = gated_inputs("meta", 4096, 14336, 4096)
    ptx = gated_gemm.source("ptx", x, gate, up)
    steps = ptx.count("mma.sync") // 32  # a warp's 64 x 64 of sums, as in the plain GEMM, by 16 of K
    assert ptx.count("ldmatrix") == 8 * (steps + 1)  # the first step's fragments are also fetched ahead of the loop


@native
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_dtypes(device, dtype):
    assert_right(gated_gemm, *gated_inputs(device, dtype=dtype))


@native
def test_any_layout_and_leading_dimensions(device):
    x, gate, up = gated_inputs(device, K=77)
    expected = gated_gemm(x, gate, up)
    assert_same(gated_gemm(framed(x, 3), transposed(gate), up=up), expected)
    assert_same(gated_gemm(x.view(7, 10, 77), gate, up), expected.view(7, 10, -1))
    assert gated_gemm(x[3], gate, up).shape == (136,)


@native
@pytest.mark.parametrize("sizes", [(0, 16, 16), (3, 0, 16), (3, 16, 0)])
def test_empty_sizes(device, sizes):
    assert_same(gated_gemm(*gated_inputs(device, *sizes)), torch.zeros(sizes[:2], dtype=F16, device=device))


@pytest.mark.sanitize
def test_epilogue_with_scalars_and_two_outputs(device):
    x, w, residual = randn(device, 3, 47, 200), randn(device, 139, 200), randn(device, 3, 47, 139)
    assert_right(kernels.residual_gemm, x, w, residual, randn(device, 3, 47, dtype=F32), 0.5)


@pytest.mark.sanitize
def test_prologue_on_the_left_operand(device):
    assert_right(kernels.normed_gemm, randn(device, 133, 328), randn(device, 328), randn(device, 328, 139))


@pytest.mark.sanitize
def test_computed_right_operand(device):
    codes = torch.randint(-128, 128, (139, 328), dtype=torch.int8).to(device)
    assert_right(kernels.int8_gemm, randn(device, 133, 328), codes, randn(device, 139, scale=0.1))


@pytest.mark.sanitize
def test_tiles_that_start_where_a_tensor_says(device):
    starts = torch.tensor([7, -20, 290, 2**40, -(2**62)], device=device)
    assert_right(kernels.windows_gemm, randn(device, 300, 136), randn(device, 200, 72), starts)


@pytest.mark.sanitize
def test_rowwise_kernel(device):
    assert_right(kernels.norm_and_shift, randn(device, 2, 37, 139) - 4, 3)


@pytest.mark.devices("simulator", "cuda")
def test_schedule_of_ones_own(device):
    assert_right(kernels.scheduled_by_hand, *gated_inputs(device)[:2])


def test_block_that_no_step_took_is_an_error():
    def forgets_a_load(sch, spec, config):
        steps = lang.steps
        blocks, warps = steps.Blocks(sch), steps.Warps(config.warp_rows, config.warp_cols)
        steps.launch(sch)
        steps.place_buffers(sch, shared=blocks.results)
        steps.copy_in(sch, blocks.loads[0], warps)
        steps.multiply(sch, blocks.products[0], warps)
        steps.elementwise(sch, blocks.elementwise, warps)

    tiling = lang.gemm_tiling().with_schedule("sm_80", forgets_a_load)
    forgetful = lang.kernel(kernels.RELU, tiling, name="forgetful")(kernels.relu_definition)
    with simulated(), pytest.raises(RuntimeError, match=r"no step of the schedule took .* w_tile \(a load\)"):
        forgetful(*gated_inputs("cpu")[:2])


@native
def test_compiles_with_dynamic_sizes_and_passes_opcheck(device):
    compiled = torch.compile(lambda *x: gated_gemm(*x) + 1, fullgraph=True, dynamic=True, backend="aot_eager")
    for M in (70, 9):
        inputs = gated_inputs(device, M)
        assert_same(compiled(*inputs), gated_gemm(*inputs) + 1)
    torch.library.opcheck(gated_gemm.operator.overload, inputs)


@native
def test_autocast_and_vmap(device):
    x, gate, up = gated_inputs(device)
    with torch.autocast(device.type, F16):
        assert_same(gated_gemm(x.float(), gate.float(), up), gated_gemm(x, gate, up))
    assert_same(torch.vmap(gated_gemm, (0, None, None))(torch.stack([x, x]), gate, up)[1], gated_gemm(x, gate, up))


@native
def test_gradient_is_refused_until_it_is_registered(device):
    relu = lang.kernel(kernels.RELU, lang.gemm_tiling(), name="relu_gemm")(kernels.relu_definition)
    x, w = (each.requires_grad_() for each in gated_inputs(device)[:2])
    with pytest.raises(NotImplementedError, match="no backward pass"):
        relu(x, w).sum().backward()

    @relu.register_backward
    def backward(grad, x, w):
        grad = grad * (relu(x, w) > 0)
        return grad @ w, grad.T @ x

    assert_matches(relu, lambda x, w: (x @ w.T).relu(), x, w)


@pytest.mark.parametrize(
    ("form", "card", "text"),
    [
        ("definition", None, "tk.role"),
        ("tir", None, "tk.threads"),
        ("cuda", "H100", "wgmma"),
        ("cuda", "L4", "mma.sync"),
    ],
)
def test_source_can_be_printed(form, card, text):
    assert text in gated_gemm.source(form, *gated_inputs("meta"), card=card)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, gate, up: (x, gate), "takes x, gate, up"),
        (lambda x, gate, up: (x, gate, up[:5]), r"up has shape \[5, 200\]; it must be \[N, K\], with N = 136"),
        (lambda x, gate, up: (x, gate[0], up), "gate has shape"),
        (lambda x, gate, up: (x, gate.float(), up), "gate has dtype"),
        (lambda x, gate, up: (x, gate, None), "up is a NoneType"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gated_gemm(*change(*gated_inputs("cpu")))
