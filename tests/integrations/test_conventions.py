"""What PyTorch's users take for granted. opcheck and torch.compile of each operator are in tests/ops."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tir_kernels as tk
from tests.integrations.block import Block, assert_close, gradients
from tests.ops.marks import gpu_only, native
from tests.ops.tolerance import assert_same
from tests.programs import finish, python, start

WORKERS = """
import multiprocessing, torch, tir_kernels as tk
from torch.utils.data import DataLoader

def product(rows):
    x = torch.ones(rows, 64)
    return tk.linear(x, x, x[:, 0]).sum().item()

class Products(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, n):
        return product(100 + n)

if __name__ == "__main__":
    torch.set_num_threads(2)
    assert product(200) == 65 * 200**2
    expected = [65.0 * rows**2 for rows in (100, 101)]
    for method in ("fork", "spawn"):
        loader = DataLoader(Products(), None, num_workers=1, multiprocessing_context=method, timeout=200)
        assert list(loader) == expected
    with multiprocessing.get_context("fork").Pool(1) as pool:  # unlike a loader, it leaves the count of threads alone
        assert pool.map_async(product, [100, 101]).get(60) == expected
"""


@native
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_sizes_saves_and_loads(device, strict):
    model, sizes = Block().to(device), {0: torch.export.Dim("B", max=99), 1: torch.export.Dim("L", max=9999)}
    program = torch.export.export(
        model, (torch.randn(2, 20, 64, device=device),), dynamic_shapes=[sizes], strict=strict
    )
    assert "tir_kernels.attention" in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    x = torch.randn(3, 37, 64, device=device)
    assert_same(torch.export.load(file).module()(x), model(x))


@native
@torch.no_grad()
def test_quantized_layer_exports(device):
    model = tk.quantize_model(torch.nn.Sequential(torch.nn.Linear(128, 32)).to(device, torch.float16))
    x = torch.randn(7, 128, device=device, dtype=torch.float16)
    program = torch.export.export(model, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("M")}])
    assert_same(program.module()(x), model(x))


@gpu_only
def test_reduce_overhead_trains_with_replayed_graphs(device):
    model = Block().to(device)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    torch._dynamo.utils.counters.clear()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(2, 40, 64, device=device)
        assert_close([grad.clone() for grad in gradients(compiled, x)], gradients(model, x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.compiler.reset()


@native
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_draws_the_same_dropout_again(device, reentrant):
    model, x = Block(dropout_p=0.5).to(device), torch.randn(2, 20, 64, device=device, requires_grad=True)
    results = []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        forward(x).square().sum().backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert_same(*results)


@native
@pytest.mark.exhaustive
def test_autocast_keeps_float32_gradients_near_the_true_ones(device):
    model, x = Block().to(device), torch.randn(2, 20, 64, device=device)
    exact = torch.cat([grad.flatten() for grad in gradients(model, x)])
    model.forward = torch.autocast(device.type, torch.float16)(model.forward)
    lowered = torch.cat([grad.flatten() for grad in gradients(model, x)])
    assert lowered.dtype == torch.float32
    assert 0 < (lowered - exact).norm() < 4 * torch.finfo(torch.float16).eps * exact.norm()


@native
def test_threads_at_once(device):
    model, inputs = Block().to(device), [torch.randn(2, 1 + n % 7, 64, device=device) for n in range(80)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(torch.no_grad()(model), inputs))
    assert_same(outputs, [model(x).detach() for x in inputs])


def test_forked_and_spawned_workers(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    python(tmp_path / "workers.py", PYTHONPATH=".")


def test_ddp_fsdp2_and_dtensor_on_two_processes(tmp_path):
    ranks = [start("-m", "tests.integrations.ranks", n, tmp_path / "store", GLOO_SOCKET_IFNAME="lo") for n in range(2)]
    try:
        assert all("dropout passed" in finish(rank) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
