"""The PTX instructions that sm_90a adds, as calls of the emulated machine."""

import re
from collections.abc import Callable

from tests.simulator.instruction import Instruction


def shared_address(op: Instruction, index: int) -> str:
    """Only shared::cluster reaches another block."""
    address = f"uint32_t({op.operands[index][0]})"
    return address if "shared::cluster" in op.opcode else f"emu::own_address({address})"


def box(op: Instruction, index: int) -> str:
    tensor_map, *corner = op.operands[index]
    assert f".{len(corner)}d." in op.opcode, f"{op.opcode} has {len(corner)} coordinates"
    return f"emu::Box{{(const void*)({tensor_map}), {len(corner)}, {{{', '.join(f'int({c})' for c in corner)}}}}}"


def bulk_load(op: Instruction) -> str:
    if ".tensor" in op.opcode:
        call, source, barrier = "tensor_load", box(op, 1), 2
    else:
        call, source, barrier = "bulk_load", f"{op.pointer(1, shared=False)}, {op.scalar(2)}", 3
    ranks = f"uint16_t({op.scalar(barrier + 1)})" if ".multicast" in op.opcode else "-1"
    return f"emu::{call}({shared_address(op, 0)}, {source}, {shared_address(op, barrier)}, {ranks});"


def bulk_store(op: Instruction) -> str:
    source, add = shared_address(op, 1), int(".add" in op.opcode)
    if ".tensor" in op.opcode:
        return f"emu::tensor_store({box(op, 0)}, {source}, {add});"
    return f"emu::bulk_store({op.pointer(0, shared=False)}, {source}, {op.scalar(2)}, {add});"


def arrive(op: Instruction) -> str:
    """The state that it returns serves only waits without .parity, which have no rule."""
    last = op.scalar(2) if len(op.operands) > 2 else "1"
    count, size = ("1", last) if ".expect_tx" in op.opcode else (last, "0")
    return f"emu::mbarrier_arrive({shared_address(op, 1)}, {count}, {size});"


def wgmma(op: Instruction) -> str:
    n, k, *formats = re.search(r"m64n(\d+)k(\d+)\.f32\.(\w+)\.(\w+)", op.opcode).groups()
    sums, a, (b,), *rest = op.operands
    accumulate, a_sign, b_sign, *transposed = (each[0] for each in rest)
    if k != "16":  # only operands of 16 bits can be transposed
        assert not transposed, f"bad {op.opcode}"
        transposed = ["0"] * (2 if len(a) == 1 else 1)
    assert (len(sums), len(a), len(transposed)) in [(int(n) // 2, 1, 2), (int(n) // 2, 4, 1)], f"bad {op.opcode}"
    descriptor, fragments = (a[0], []) if len(a) == 1 else ("0", a)
    fields = [*(f"emu::{each}" for each in formats), n, f"bool({accumulate})", f"float({a_sign} * {b_sign})"]
    fields += [f"bool({transposed[0] if len(a) == 1 else 0})", f"bool({transposed[-1]})"]
    fields += [f"uint64_t({descriptor})", f"uint64_t({b})", f"{{{', '.join(f'&{each}' for each in fragments)}}}", "d_"]
    return f"void* d_[] = {{{', '.join(f'&{each}' for each in sums)}}}; emu::wgmma({{{', '.join(fields)}}});"


def elect(op: Instruction) -> str:
    leader, chosen = op.operands[0][0].split("|")
    return f"{chosen} = emu::elect({op.scalar(1)});" + ("" if leader == "_" else f" {leader} = 0;")


def add_vector(op: Instruction) -> str:
    values = [op.value(1, "float", lane) for lane in range(len(op.operands[1]))]
    vector = f"float{len(values)}"
    return f"atomicAdd(({vector}*)({op.scalar(0)}), {vector}{{{', '.join(values)}}});"


def stmatrix(op: Instruction) -> str:
    return f"emu::stmatrix({len(op.operands[1])}, {int('.trans' in op.opcode)}, {op.pointer(0)}, {op.words(1)});"


CTA = r"\.shared(::cta)?"
ANY = r"\.shared(::cta|::cluster)?"
ORDER = r"(\.(release|acquire|relaxed))?(\.(cta|cluster))?"
HINT = r"(\.L2::cache_hint)?"
LOAD = rf"{ANY}\.global(\.tile)?\.mbarrier::complete_tx::bytes(\.multicast::cluster)?{HINT}"
RULES: dict[str, Callable[[Instruction], str]] = {
    rf"cp\.async\.bulk(\.tensor\.[1-5]d)?{LOAD}": bulk_load,
    rf"cp\.async\.bulk(\.tensor\.[1-5]d)?\.global{CTA}(\.tile)?\.bulk_group{HINT}": bulk_store,
    rf"cp\.reduce\.async\.bulk\.tensor\.[1-5]d\.global{CTA}\.add(\.tile)?\.bulk_group{HINT}": bulk_store,
    rf"cp\.reduce\.async\.bulk\.global{CTA}\.bulk_group{HINT}\.add\.f32": bulk_store,
    r"cp\.async\.bulk\.commit_group": lambda op: "emu::bulk_commit();",
    r"cp\.async\.bulk\.wait_group(\.read)?": lambda op: f"emu::bulk_wait({op.scalar(0)});",
    r"cp\.async\.bulk\.prefetch(\.tensor\.[1-5]d)?\.L2\.global(\.tile)?" + HINT: lambda op: ";",
    r"prefetch(\.param|\.const)?\.tensormap": lambda op: f"emu::prefetch_tensor_map((const void*)({op.scalar(0)}));",
    r"createpolicy\.fractional(\.L2::evict_\w+)+\.b64": lambda op: op.set("uint64_t(0)"),
    rf"mbarrier\.init{CTA}\.b64": lambda op: f"emu::mbarrier_init({shared_address(op, 0)}, {op.scalar(1)});",
    rf"mbarrier\.inval{CTA}\.b64": lambda op: f"emu::mbarrier_invalidate({shared_address(op, 0)});",
    rf"mbarrier\.arrive(\.expect_tx)?{ORDER}{ANY}\.b64": arrive,
    rf"mbarrier\.expect_tx{ORDER}{ANY}\.b64": lambda op: (
        f"emu::mbarrier_arrive({shared_address(op, 0)}, 0, {op.scalar(1)});"
    ),
    # It may block for as long as it likes, so it blocks until it succeeds.
    rf"mbarrier\.try_wait\.parity{ORDER}{CTA}\.b64": lambda op: (
        f"emu::mbarrier_wait({shared_address(op, 1)}, {op.scalar(2)}); {op.scalar(0)} = true;"
    ),
    rf"cp\.async\.mbarrier\.arrive(\.noinc)?{CTA}\.b64": lambda op: (
        f"emu::mbarrier_arrive_after_copies({shared_address(op, 0)}, {int('.noinc' in op.opcode)});"
    ),
    r"mapa\.shared::cluster\.u32": lambda op: op.set(f"emu::map_to_rank({op.scalar(1)}, {op.scalar(2)})"),
    rf"fence\.proxy\.async({ANY})?": lambda op: "emu::fence_proxy();",
    r"fence\.proxy\.async\.global|fence\.mbarrier_init\.release\.cluster": lambda op: ";",
    r"griddepcontrol\.(wait|launch_dependents)": lambda op: ";",  # grids run one after another
    r"barrier\.cluster\.arrive(\.release|\.relaxed)?(\.aligned)?": lambda op: "emu::arrive_cluster();",
    r"barrier\.cluster\.wait(\.acquire)?(\.aligned)?": lambda op: "emu::wait_cluster();",
    r"elect\.sync": elect,
    r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32": lambda op: (
        f"emu::set_registers({op.scalar(0)}, {int('.inc' in op.opcode)});"
    ),
    rf"stmatrix\.sync\.aligned\.m8n8\.x[124](\.trans)?{CTA}\.b16": stmatrix,
    rf"red(\.relaxed)?(\.gpu)?\.global\.(add{HINT}\.v[24]\.f32|v[24]\.f32\.add)": add_vector,
    r"wgmma\.mma_async\.sync\.aligned\.m64n\d+(k16\.f32\.(f16|bf16)\.\2|k8\.f32\.tf32\.tf32)": wgmma,
    r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k32\.f32(\.e4m3|\.e5m2){2}": wgmma,
    r"wgmma\.fence\.sync\.aligned": lambda op: "emu::wgmma_fence();",
    r"wgmma\.commit_group\.sync\.aligned": lambda op: "emu::wgmma_commit();",
    r"wgmma\.wait_group\.sync\.aligned": lambda op: f"emu::wgmma_wait({op.scalar(0)});",
}
