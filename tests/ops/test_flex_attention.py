"""flex_attention and create_block_mask, against the plain formula and against PyTorch's own."""

import random
from functools import partial

import pytest
import torch
from torch._higher_order_ops.flex_attention import math_attention
from torch.nn.attention import flex_attention as pytorch
from torch.utils.flop_counter import FlopCounterMode

import tir_kernels as tk
from tests.ops.flex import assert_flex, documents, learnt, masking, scoring
from tests.ops.inputs import BF16, F32, framed, qkv, transposed
from tests.ops.marks import cpu_only, gpu_only, native
from tests.ops.tolerance import assert_same
from tir_kernels import kinds, runtime
from tir_kernels.bench.cases.flex import VARIANTS, mods_of
from tir_kernels.compiler import listing
from tir_kernels.kinds import block_sparse
from tir_kernels.ops.attention.flex_operators import LISTS
from tir_kernels.specs import CARDS, CPU

exhaustive = pytest.mark.exhaustive
not_sm_80 = pytest.mark.devices("cpu", "hopper", "cuda")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def document_mask(device, L, S, B=1, H=2, size=110, prefix=0, block=128):
    return tk.create_block_mask(masking(documents(device, B, H, S, size), prefix, S - L), B, H, L, S, device, block)


def check_uneven_rows(device):
    mask = document_mask(device, 300, 420, B=2, prefix=130)
    assert mask.full_kv_num_blocks.any() and not mask.to_dense().all()
    assert_flex(qkv(device, 300, 420, B=2), scoring, learnt(device), mask)


@pytest.mark.sanitize
@not_sm_80
def test_masks_by_batch_and_head_with_learnt_tensors(device):
    check_uneven_rows(device)


@exhaustive
@pytest.mark.devices("simulator")
def test_masks_by_batch_and_head_with_learnt_tensors_on_sm_80(device):
    check_uneven_rows(device)


@not_sm_80
@pytest.mark.parametrize("block", [256, (128, 384)])
def test_large_blocks_in_any_order(device, block):
    mask = document_mask(device, 400, 520, size=300, block=block)
    for counts, indices in zip(LISTS[::2], LISTS[1::2], strict=True):
        for count, row in zip(getattr(mask, counts).flatten(), getattr(mask, indices).flatten(0, 2), strict=True):
            row[:count], row[count:] = row[:count].flip(0), -(2**31)
    assert_flex(qkv(device, 400, 520), scoring, learnt(device), mask)


@not_sm_80
def test_a_count_past_its_list_takes_the_whole_list(device):
    mask = tk.create_block_mask(lambda b, h, i, j: (i + j) % 3 > 0, 1, 1, 200, 270, device)
    mask.kv_num_blocks.fill_(2**31 - 1)
    assert_flex(qkv(device, 200, 270, grad=False), block_mask=mask)


@exhaustive
@pytest.mark.parametrize(("block", "D"), [(64, 128), ((192, 64), 64)])
def test_blocks_of_64_and_grouped_heads(device, block, D):
    assert_flex(qkv(device, 200, 260, D, Hkv=1), block_mask=document_mask(device, 200, 260, block=block))


@pytest.fixture
def mask_as_bits(device, monkeypatch):
    monkeypatch.setattr(block_sparse, "FEWEST_SCORES_FOR_BITS", 0)
    runtime.forget()
    yield
    runtime.forget()


@pytest.mark.sanitize
@pytest.mark.devices("hopper", "cuda")
@pytest.mark.parametrize("block", [128, (256, 384)])
def test_a_mask_turned_into_bits(device, mask_as_bits, block):
    """First a formula that differs by batch and head. Then one that does not, under lists that do."""
    assert_flex(qkv(device, 300, 420, B=2), block_mask=document_mask(device, 300, 420, B=2, prefix=130, block=block))
    scattered = torch.rand(300, 420).to(device) < 0.3
    mask = tk.create_block_mask(lambda b, h, i, j: j >= 384 * h, 1, 2, 300, 420, device, block)
    lists = mask.kv_num_blocks + mask.full_kv_num_blocks, mask.to_dense().argsort(descending=True).int()
    mask = pytorch.BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=block, mask_mod=lambda b, h, i, j: scattered[i, j], seq_lengths=(300, 420)
    )
    assert_flex(qkv(device, 300, 420), block_mask=mask, mask_mod=lambda b, h, i, j: scattered[i, j] & (j >= 384 * h))


@exhaustive
@pytest.mark.devices("simulator", "hopper", "cuda")
@pytest.mark.parametrize(("block", "D", "deterministic"), [(64, 128, False), ((192, 64), 64, True), (128, 128, False)])
def test_bits_under_other_tiles(device, mask_as_bits, block, D, deterministic):
    mask = document_mask(device, 200, 260, block=block)
    torch.use_deterministic_algorithms(deterministic)
    try:
        assert_flex(qkv(device, 200, 260, D, Hkv=1), scoring, [x.detach() for x in learnt(device)], mask)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("variant", "length", "has_bits"),
    [("documents", 8192, True), ("documents", 512, False), ("documents", 2**18, False), ("causal", 8192, False)],
)
def test_bits_are_made_where_they_pay_and_are_small(variant, length, has_bits):
    mask_mod = mods_of(variant, torch.zeros(1, 1), 128).mask
    with runtime.using(dry_run := runtime.DryRun(CARDS["H200"], "sm_90a")):
        mask = tk.create_block_mask(mask_mod, 1, 1, 70, 139, "cpu")
        tk.flex_attention(*qkv(torch.device("cpu"), 70, 139, grad=False), block_mask=mask)
    spec, _ = dry_run.calls[-1]
    kernel = kinds.choose(spec, (2, 16, 16, length, length), dry_run.card, dry_run.arch)
    assert kernel.spec.mask_bits == has_bits
    assert kernel in kinds.kernels_for(spec, dry_run.card, dry_run.arch)


@exhaustive
@pytest.mark.parametrize("by_head", [False, True])
def test_decoding_one_token(device, by_head):
    document = documents(device, 1, 4 if by_head else 1, 1100, 700).expand(1, 4, -1)
    mask = tk.create_block_mask(masking(document, 130, 1099), 1, 4 if by_head else None, 1, 1100, device)
    captured = [x.detach() for x in learnt(device, H=4)]
    assert_flex(qkv(device, 1, 1100, H=4, Hkv=2, grad=False), scoring, captured, mask)


@not_sm_80
def test_empty_blocks_are_not_read_and_full_ones_skip_the_mask(device):
    def lists(*rows):
        return [torch.tensor([[each]], dtype=torch.int32, device=device) for each in rows]

    hides_all = masking(documents(device, 1, 2, 384, 1000), shift=-200)
    partial_lists, full_lists = lists([0], [[0, 1, 2]]), lists([1], [[1, 0, 2]])
    mask = pytorch.BlockMask.from_kv_blocks(*partial_lists, *full_lists, mask_mod=hides_all)
    (q, k, v), captured = qkv(device, 128, 384, grad=False), [x.detach() for x in learnt(device, reach=0)]
    expected = tk.attention(q * captured[0], k[:, :, 128:256], v[:, :, 128:256])
    for x in (k, v):
        x[:, :, :128] = x[:, :, 256:] = torch.nan
    torch.testing.assert_close(tk.flex_attention(q, k, v, scoring(*captured), mask), expected, rtol=0, atol=2e-3)


@native
@pytest.mark.parametrize("compute_q_blocks", [False, True])
def test_rows_that_list_only_their_best_blocks_have_gradients(device, compute_q_blocks):
    """`kv_indices` is narrower than the keys' blocks, so PyTorch makes too few lists by keys, if any."""
    mask_mod = masking(documents(device, 1, 2, 384, 1000), prefix=384)
    for best in ([[2, 0], [1, 0]], [[1, 2], [2, 1]]):  # the second call is replayed
        counts, indices = (torch.tensor([[x]], dtype=torch.int32, device=device) for x in ([2, 1], best))
        mask = pytorch.BlockMask.from_kv_blocks(
            counts, indices, counts * 0, indices, 128, mask_mod, (200, 384), compute_q_blocks
        )
        dense = torch.tensor([[n in row for n in range(3)] for row in (best[0], best[1][:1])], device=device)
        shown = lambda b, h, i, j, dense=dense: dense[i // 128, j // 128]  # noqa: E731
        assert_flex(qkv(device, 200, 384), scoring, learnt(device), mask, shown)


@native
def test_create_block_mask_takes_pytorchs_options(device):
    mask_mod, usual = (mask := document_mask(device, 300, 420, prefix=130)).mask_mod, mask.to_dense()
    mask = tk.create_block_mask(mask_mod, 1, 2, 300, 420, device, _compile=True, separate_full_blocks=False)
    assert mask.full_kv_indices is mask.full_q_indices is None and torch.equal(mask.to_dense(), usual)
    assert_flex(qkv(device, 300, 420), scoring, learnt(device), mask)


@not_sm_80
def test_one_row_past_a_block(device):
    mask = document_mask(
        device, 1025 if device.type == "cuda" else 257, 1025 if device.type == "cuda" else 257, size=2000
    )
    inputs = qkv(device, *mask.seq_lengths)
    assert_flex(inputs, partial(scoring, slope=1.0), learnt(device, t=1.0), mask)


@not_sm_80
def test_a_formula_run_on_padding(device):
    """Past the ends of its tensors lies NaN, and the simulator checks every address."""
    t, table = learnt(device, reach=129)
    assert_flex(qkv(device, 130, 130), scoring, (t, framed(table)), document_mask(device, 130, 130))


@native
def test_a_learnt_scalar(device):
    results = assert_flex(qkv(device), scoring, learnt(device), document_mask(device, 70, 139))
    assert results["gradient of input 3"].shape == ()


@exhaustive
def test_the_score_is_unused(device):
    results = assert_flex(qkv(device), lambda: lambda score, b, h, i, j: (j - i).abs() * -0.1)
    assert not results["gradient of input 0"].any() and not results["gradient of input 1"].any()


@native
def test_a_closure_for_each_step(device, monkeypatch):
    specs, select = set(), runtime.select
    monkeypatch.setattr(runtime, "select", lambda spec, *rest: specs.add(spec) or select(spec, *rest))
    for n in range(20):
        L, S = 70 + n // 2, 139 + 7 * (n // 2)
        captured = [x.detach() for x in learnt(device, reach=n, t=1 + n / 10)]
        mask = document_mask(device, L, S, size=20 + n, prefix=n)
        assert_flex(qkv(device, L, S, grad=False), partial(scoring, slope=n / 50), captured, mask)
    sorts = ["sort_blocks"] if device.type == "cpu" else []  # a GPU runs so few tiles all at once, in no order
    assert sorted(spec.operator for spec in specs) == ["attention", "classify_blocks", *sorts]


@native
def test_a_replayed_call_sees_new_values_and_any_layout(device):
    (q, k, v), (t, table), mask = qkv(device), learnt(device), document_mask(device, 70, 139)
    for _ in range(3):
        table.data.normal_()
        assert_flex((transposed(q, 1, 2), transposed(k), framed(v)), scoring, (t, transposed(table)), mask, scale=0.2)


@native
def test_a_row_with_no_key_and_no_keys_at_all(device):
    mask = tk.create_block_mask(masking(documents(device, 1, 2, 139, 500), shift=-5), 1, 2, 70, 139, device)
    assert assert_flex(qkv(device), scoring, learnt(device), mask)["output 1"][..., :5].isneginf().all()
    assert_flex(qkv(device, 5, 0), scoring, [x.detach() for x in learnt(device)])


@pytest.mark.devices("cpu", "simulator", "cuda")
@pytest.mark.parametrize("block", [128, (64, 192), 50])
def test_block_mask_is_pytorchs(device, block):
    mask_mod = masking(documents(device, 2, 2, 700, 270), 130, 300)
    ours, theirs = (
        make(mask_mod, 2, 2, 400, 700, device, block) for make in (tk.create_block_mask, pytorch.create_block_mask)
    )
    assert (ours.shape, ours.BLOCK_SIZE) == (theirs.shape, theirs.BLOCK_SIZE)
    for name in LISTS:
        assert_same(getattr(ours, name), getattr(theirs, name))


@exhaustive
@not_sm_80
def test_a_quotient_that_is_whole_is_not_rounded_down(device):
    """In float32, 41 * (1 / 41) is less than 1."""
    slopes = torch.tensor([0.5, -1.0], device=device, requires_grad=True)

    def scoring(slopes):
        return lambda score, b, h, i, j: score.abs() + slopes[h].abs() * (j / 41).floor()

    assert_flex(qkv(device), scoring, [slopes])


@exhaustive
@cpu_only
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_formula_may_use_a_length(device, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return tk.flex_attention(q, k, v, lambda score, b, h, i, j: score + (j == k.shape[2] - 1))

    lengths = [{2: torch.export.Dim.AUTO}] * 3
    exported = torch.export.export(Layer(), tuple(qkv(device, grad=False)), dynamic_shapes=lengths, strict=strict)
    inputs = qkv(device, 50, 90, grad=False)
    assert_same(exported.module()(*inputs), Layer()(*inputs))


@exhaustive
@native
def test_block_mask_of_262144_tokens(device):
    mask = tk.create_block_mask(lambda b, h, i, j: i >= j, None, None, 2**18, 2**18, device)
    assert mask.kv_num_blocks.eq(1).all()
    assert mask.full_kv_num_blocks.flatten().tolist() == list(range(2048))


@exhaustive
@native
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_benchmarks_variants(device, variant):
    score_mod, mask_mod = mods_of(variant, torch.randn(2, 257, device=device), 1200)
    mask = mask_mod and tk.create_block_mask(mask_mod, None, None, 1200, 1200, device)
    inputs = qkv(device, 1200, 1200, 128, dtype=BF16, grad=device.type == "cuda")
    assert_flex(inputs, lambda: score_mod, (), mask)


def random_formulas(seed, ids, weights):
    """A score_mod, and a mask_mod with its own draws. Each draws the same formula at every call."""

    def integer(draw, at, depth):
        if not depth:
            return draw.choice([*at, *at[2:]])
        a, b, n = integer(draw, at, depth - 1), integer(draw, at, depth - 1), draw.randint(2, 9)
        return draw.choice(
            [lambda: a + b, lambda: a - n * b, lambda: (a - b) // n, lambda: (a - b) % n, lambda: ids[a % 7 - 3] + b]
        )()

    def condition(draw, at):
        return draw.choice([torch.lt, torch.ge, torch.ne])(integer(draw, at, 2), integer(draw, at, 1))

    def score_mod(score, *at):
        draw = random.Random(seed)
        bent = draw.choice([torch.tanh, torch.sin, torch.sigmoid, torch.nn.functional.silu])(score)
        bias = weights[integer(draw, at, 2).clamp(-4, 4)] + (integer(draw, at, 1).abs() + 1).log()
        return torch.where(condition(draw, at), bent, score / 2) + bias

    first, second = ((lambda *at, n=n: condition(random.Random(seed + n), at)) for n in (100, 200))
    return score_mod, pytorch.or_masks(pytorch.and_masks(first, second), lambda b, h, i, j: j == 0)


@exhaustive
@pytest.mark.parametrize("seed", range(2))
@not_sm_80
def test_random_formulas_against_pytorchs_eager_attention(device, seed):
    ids, weights = torch.randint(-5, 50, (7,), dtype=torch.int32, device=device), torch.randn(9, device=device)
    score_mod, mask_mod = random_formulas(seed, ids, weights)
    inputs = qkv(device, 140, 200, B=2, grad=False)
    ours = tk.flex_attention(*inputs, score_mod, tk.create_block_mask(mask_mod, 2, 2, 140, 200, device))
    # PyTorch's compiler cannot trace `random`, so this is the function that its eager flex_attention ends in.
    mask, wide = pytorch.create_block_mask(mask_mod, 2, 2, 140, 200, device), [x.float() for x in inputs]
    expected, *_ = math_attention(*wide, score_mod, mask.as_tuple(), 1 / 8, {})
    torch.testing.assert_close(ours.float(), expected, rtol=0, atol=3e-3)


@exhaustive
@native
def test_auxiliary_outputs_are_those_of_pytorchs_eager_attention(device):
    (q, k, v), mask = qkv(device, B=2, dtype=F32, grad=False), document_mask(device, 70, 139, B=2)
    request, score_mod = pytorch.AuxRequest(lse=True, max_scores=True), scoring(*(x.detach() for x in learnt(device)))
    out, aux = tk.flex_attention(q, k[:1], v[:1], score_mod, mask, return_aux=request)
    torch.testing.assert_close(out, pytorch.flex_attention(q, k[:1], v[:1], score_mod, mask))
    at = [torch.arange(size, device=device).view(-1, *[1] * (3 - n)) for n, size in enumerate((2, 2, 70, 139))]
    scores = score_mod(q @ k[:1].mT / 8, *at).masked_fill(~mask.mask_mod(*at), -torch.inf)
    torch.testing.assert_close(tuple(aux), (scores.logsumexp(-1), scores.amax(-1)))


@native
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=exhaustive)])
def test_compiles_whole_with_its_block_mask_and_gradients(device, backend, monkeypatch):
    monkeypatch.undo()  # the compiler has to see PyTorch's own `empty`, not the poisoning one

    def layer(q, k, v, t, table, document, slope):
        (_, _, L, _), S = q.shape, k.shape[2]
        mask = tk.create_block_mask(masking(document, 3, S - L), 1, 2, L, S, q.device)
        return tk.flex_attention(q, k, v, scoring(t, table, slope), mask)

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for S, slope in ((139, 0.1), (150, 0.2)):
        leaves, document = [*qkv(device, 70, S), *learnt(device)], documents(device, 1, 2, S, 50)
        actual, expected = (function(*leaves, document, slope) for function in (compiled, layer))
        assert_same(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), leaves) for out in (actual, expected)))


@gpu_only
def test_a_cuda_graph_sees_new_values(device):
    inputs, (t, table) = qkv(device, grad=False), (x.detach() for x in learnt(device))
    call, graph = (
        partial(tk.flex_attention, *inputs, scoring(t, table), document_mask(device, 70, 139)),
        torch.cuda.CUDAGraph(),
    )
    call()
    with torch.cuda.graph(graph):
        out = call()
    table.normal_()
    graph.replay()
    assert_same(out, call())


@cpu_only
def test_works_under_torch_func_and_counts_its_flops(device):
    (q, k, v), (t, table), mask = qkv(device), learnt(device), document_mask(device, 70, 139)

    def loss(q, t, table):
        return tk.flex_attention(q, k.detach(), v.detach(), scoring(t, table), mask).float().sum()

    with FlopCounterMode(display=False) as counter:
        expected = torch.autograd.grad(loss(q, t, table), (q, t, table))
    assert counter.get_total_flops() == 7 * 2 * 2 * 70 * 139 * 64
    assert_same(torch.func.grad(loss, (0, 1, 2))(q, t, table), expected)
    tables = torch.stack([table, -table]).detach()
    assert_same(torch.vmap(partial(loss, q, t))(tables), torch.stack([loss(q, t, each) for each in tables]))


@cpu_only
def test_a_recorded_list_names_every_kernel_of_a_training_step(device, tmp_path):
    mask = document_mask(device, 70, 139)

    def launched(card, arch):
        with runtime.using(dry_run := runtime.DryRun(card, arch)):
            tk.flex_attention(*qkv(device), scoring(*learnt(device)), mask).sum().backward()
        return dry_run

    for spec, sizes in launched(CARDS["H200"], "sm_90a").calls:
        listing.add_spec(tmp_path / "kernels.json", spec, sizes)
    for card, arch in ((CARDS["H200"], "sm_90a"), (CARDS["A100"], "sm_80")):
        specs = listing.read_specs(tmp_path / "kernels.json")
        built = {kernel for spec in specs for kernel in kinds.kernels_for(spec, card, arch)}
        assert {kernel for kernel, _ in launched(card, arch).launches} <= built
    assert {spec.operator for spec, _ in launched(CPU, "cpu").calls} >= {"attention", "attention_backward"}


@cpu_only
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"key": qkv("cpu", H=1)[1], "value": qkv("cpu", H=1)[2]}, "enable_gqa"),
        (lambda: {"block_mask": torch.ones(70, 139)}, "must be a BlockMask"),
        (lambda: {"block_mask": document_mask("cpu", 70, 140)}, r"lengths \(70, 140\)"),
        (lambda: {"block_mask": document_mask("cpu", 70, 139, block=32)}, "multiples of 64"),
        (lambda: {"score_mod": 3}, "score_mod is a int"),
        (lambda: {"score_mod": lambda s, b, h, i, j: s if i > j else 0}, "score_mod has a Python `if`"),
        (lambda: {"score_mod": lambda s, *at: sum(torch.ones(()) * s for _ in range(17))}, "up to 16"),
        (lambda: {"return_lse": True, "return_aux": pytorch.AuxRequest()}, "return_aux"),
    ],
)
def test_bad_arguments_are_named(device, change, named):
    with pytest.raises((TypeError, ValueError), match=named):
        tk.flex_attention(**dict(zip(("query", "key", "value"), qkv(device), strict=True)) | change())
