"""What each of two gloo processes checks, against the same work done whole. Arguments: its rank, and a shared file."""

import copy
import sys
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tir_kernels as tk
from tests.integrations.block import Block, assert_close, gradients

WHOLE = Replicate()


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def agrees(mesh, function, inputs, placements, result=None):
    """With `result`, that is the output's placement, and the forward pass exchanges nothing."""
    inputs = [x.requires_grad_(x.is_floating_point()) for x in inputs]
    sharded = [distribute_tensor(x.detach(), mesh, [p]) for x, p in zip(inputs, placements, strict=True)]
    sharded = [x.requires_grad_(x.is_floating_point()) for x in sharded]
    with CommDebugMode() as exchanges:
        output = function(*sharded)
    assert result is None or (output.placements, exchanges.get_total_counts()) == ((result,), 0), output.placements
    output, expected = output.full_tensor(), function(*inputs)
    assert_close(output, expected)
    output.sin().sum().backward()
    expected.sin().sum().backward()
    assert_close(whole(x.grad for x in sharded), [x.grad for x in inputs])


def compiled(mesh):
    """First, so that no eager call has told DTensor our rules."""
    function = torch.compile(lambda *x: tk.attention(*x), fullgraph=True, backend="aot_eager")
    inputs = torch.randn(3, 2, 4, 20, 64)
    output = function(*(distribute_tensor(x, mesh, [Shard(1)]) for x in inputs))
    assert_close(output.full_tensor(), tk.attention(*inputs))


def ddp(mesh):
    model, x = Block(), torch.randn(4, 20, 64)
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    assert_close(gradients(wrapped, x.chunk(2)[dist.get_rank()]), gradients(model, x))


def fsdp2(mesh):
    model, x = Block(), torch.randn(4, 20, 64)
    sharded = fully_shard(copy.deepcopy(model), mesh=mesh)
    assert_close(whole(gradients(sharded, x.chunk(2)[dist.get_rank()])), gradients(model, x))


def tensor_parallel(mesh):
    model, x = Block(), torch.randn(2, 20, 64)
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"} | {"out": RowwiseParallel()}
    sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
    with CommDebugMode() as exchanges:
        output = sharded(x)
    assert exchanges.get_total_counts() == 1
    assert_close(output + 0, model(x))
    assert_close(whole(gradients(sharded, x)), gradients(model, x))


def linear(mesh):
    def inputs():
        return [torch.randn(3, 10, 32) / 4, torch.randn(24, 32), torch.randn(24)]

    agrees(mesh, tk.linear, inputs(), [WHOLE, Shard(0), Shard(0)], Shard(2))
    agrees(mesh, tk.linear, inputs(), [Shard(2), Shard(1), WHOLE], Partial())
    if torch.__version__ >= "2.13":  # the weight's gradient flattens a sharded sequence, which 2.11's DTensor refuses
        agrees(mesh, tk.linear, inputs(), [Shard(1), WHOLE, WHOLE], Shard(1))
    x, weight, bias = inputs()
    agrees(mesh, tk.linear, [x.flatten(0, 1).clone(), weight.clone(), bias.clone()], [Shard(0), WHOLE, WHOLE], Shard(0))
    sharded = [distribute_tensor(t, mesh, [p]) for t, p in ((x, Shard(2)), (weight, Shard(1)), (bias, WHOLE))]
    for activation in (None, "relu"):  # fused, which a partial sum must not be
        function = partial(tk.linear, activation=activation)
        assert_close(function(*sharded).full_tensor(), function(x, weight, bias))


def attention(mesh):
    def function(q, k, v, mask, sinks):
        return tk.attention(q, k, v, mask=mask, sinks=sinks, causal="bottom_right")

    def inputs(H, Hkv, mask):
        return [torch.randn(2, H, 9, 64), *torch.randn(2, 2, Hkv, 20, 64), torch.randn(*mask, 9, 20), torch.randn(H)]

    heads, batch = [Shard(1)] * 3, [Shard(0)] * 3
    agrees(mesh, function, inputs(4, 2, (2, 1)), [*heads, WHOLE, Shard(0)], Shard(1))
    agrees(mesh, function, inputs(4, 2, (1, 4)), [*heads, Shard(1), Shard(0)], Shard(1))
    agrees(mesh, function, inputs(4, 2, (1, 4)), [*batch, WHOLE, WHOLE], Shard(0))
    agrees(mesh, function, inputs(6, 3, (1, 1)), [*heads, WHOLE, WHOLE])  # key heads that two ranks cannot share out
    agrees(mesh, function, inputs(4, 2, (1, 1)), [*[Shard(2)] * 3, WHOLE, WHOLE])


def dropout(mesh):
    same = distribute_tensor(torch.randn(1, 1, 20, 64).repeat(1, 2, 1, 1), mesh, [Shard(1)])
    first, second = tk.attention(same, same, same, dropout_p=0.5).full_tensor()[0]
    assert not torch.equal(first, second)


CHECKS = [compiled, ddp, fsdp2, tensor_parallel, linear, attention, dropout]

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2, timeout=timedelta(minutes=5))
    for check in CHECKS:
        check(init_device_mesh("cpu", (2,)))
        print(check.__name__, "passed", flush=True)
    dist.destroy_process_group()
