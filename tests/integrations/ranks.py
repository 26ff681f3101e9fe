"""What each of two gloo processes checks, against the same work done whole. Arguments: its rank, and a shared file."""

import copy
import sys
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tir_kernels as tk
from tests.integrations.block import Block, assert_close, gradients
from tir_kernels.bench.cases.scaled import scaled_operands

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


def scaled_matmul(mesh):
    """As bytes, since gloo cannot send float8."""

    def function(a, b, *scales):
        return tk.scaled_matmul(a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn), *scales)

    for scaling, placements, result in (
        ("row", [Shard(0), WHOLE, Shard(0), WHOLE], Shard(0)),
        ("row", [WHOLE, Shard(1), WHOLE, Shard(1)], Shard(1)),
        ("block", [WHOLE, Shard(1), WHOLE, Shard(1)], None),
    ):
        a, b, *scales = scaled_operands(10, 300, 200, scaling, "cpu")
        inputs = a.view(torch.uint8), b.view(torch.uint8), *scales
        output = function(*(distribute_tensor(x, mesh, [p]) for x, p in zip(inputs, placements, strict=True)))
        assert result is None or output.placements == (result,)
        assert_close(output.full_tensor(), function(*inputs))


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


def quantized_mlp(width=128, bias=True, **options):
    layers = nn.Linear(64, width, bias), nn.GELU(), nn.Linear(width, 64, bias), nn.Linear(64, 8)
    model = nn.Sequential(*layers).half()
    return tk.quantize_model(model, **{"group_size": 32, "symmetric": False, "skip": "3"} | options)


def assert_close_in_16_bits(actual, expected):
    """Each rank rounds its own part of a sum."""
    for x, y in zip(actual, expected, strict=True):
        assert (x - y).abs().max() <= 4 * torch.finfo(torch.float16).eps * y.abs().max()


def trained(model, x):
    """The output, the input's gradient and those of the parameters that have one."""
    x = x.clone().requires_grad_()
    output = model(x)
    output.float().square().sum().backward()
    return whole([output + 0, x.grad, *(p.grad for p in model.parameters() if p.requires_grad)])


def local_share_of_codes(layer):
    return layer._words.to_local().untyped_storage().nbytes() / (layer._words.numel() * 4)


def assert_saves_and_loads_whole(sharded, model, other):
    def codes(module):
        return {key: x for key, x in module[0].state_dict().items() if key != "bias"}

    torch.testing.assert_close(codes(sharded), codes(model), rtol=0, atol=0)
    sharded[0].load_state_dict(codes(other), strict=False)
    torch.testing.assert_close(codes(sharded), codes(other), rtol=0, atol=0)


def quantized_fsdp2(mesh):
    x = torch.randn(4, 64, dtype=torch.float16)
    for prepare in (copy.copy, tk.shardable):
        if prepare is tk.shardable and torch.__version__ < "2.13":  # FSDP2 took no integer parameters
            continue
        model = quantized_mlp()
        sharded = fully_shard(prepare(copy.deepcopy(model)), mesh=mesh)
        assert_close_in_16_bits(trained(sharded, x), trained(model, x))
        assert prepare is not tk.shardable or local_share_of_codes(sharded[2]) == 0.5
        assert_saves_and_loads_whole(sharded, model, quantized_mlp(symmetric=True))


def quantized_tensor_parallel(mesh):
    x = torch.randn(2, 3, 64, dtype=torch.float16)
    # A width of 80 is no whole number of tiles for each rank.
    for width, bias, share in ((128, True, 0.5), (128, False, 0.5), (80, True, 1)):
        model = quantized_mlp(width, bias)
        sharded = parallelize_module(copy.deepcopy(model), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        assert_close_in_16_bits(trained(sharded, x), trained(model, x))
        assert local_share_of_codes(sharded[0]) == local_share_of_codes(sharded[2]) == share
        with CommDebugMode() as exchanges:
            sharded(x)
        assert share == 1 or exchanges.get_total_counts() == 1
        assert_saves_and_loads_whole(sharded, model, quantized_mlp(width, bias, symmetric=True))


def quantized_transformers(mesh):
    """QLoRA under FSDP2, and transformers' own tensor parallelism while it quantizes."""
    import peft
    from transformers.distributed import DistributedConfig

    from tests.integrations.models import small

    folder, ids = f"{sys.argv[2]}-model", torch.randint(3, 96, (2, 9))
    plain = small("llama", dtype=torch.float16, num_key_value_heads=2, intermediate_size=256)
    plain.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    options = {"quantization_config": tk.QuantizationConfig(group_size=32, symmetric=False)}
    model = type(plain).from_pretrained(folder, **options)
    sharded = type(plain).from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2), **options)
    assert local_share_of_codes(sharded.model.layers[0].mlp.down_proj) == 0.5
    for gradients_on in (False, True):
        with torch.set_grad_enabled(gradients_on):
            assert_close_in_16_bits([sharded(ids).logits], [model(ids).logits])

    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    sharded = copy.deepcopy(model) if torch.__version__ < "2.13" else tk.shardable(copy.deepcopy(model))
    for module in (*sharded.base_model.model.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    for each in (sharded, model):
        each(ids, labels=ids).loss.backward()
    assert_close(*(whole(p.grad for p in each.parameters() if p.requires_grad) for each in (sharded, model)))


CHECKS = [compiled, ddp, fsdp2, tensor_parallel, linear, scaled_matmul, attention]
CHECKS += [quantized_fsdp2, quantized_tensor_parallel, quantized_transformers, dropout]

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2, timeout=timedelta(minutes=5))
    for check in CHECKS:
        check(init_device_mesh("cpu", (2,)))
        print(check.__name__, "passed", flush=True)
    dist.destroy_process_group()
