"""Builds a GEMM, an attention and a 4-bit matmul for sm_80, then runs each beside PyTorch's: quickstart.py DIR"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.benchmark import Timer

import tir_kernels as tk
from tir_kernels.cli.tracing import trace
from tir_kernels.compiler.listing import add_spec
from tir_kernels.runtime import Target, card_of
from tir_kernels.runtime.targets import arch_for
from tir_kernels.specs import CARDS

Call = Callable[[], torch.Tensor]
TOLERANCE = 2e-3  # of the largest output: two steps of float16


def cases(device: torch.device, size: int) -> Iterator[tuple[str, Call, Callable[..., torch.Tensor], list]]:
    """A title, our call, PyTorch's function and its arguments."""
    random = partial(torch.randn, dtype=torch.float16, device=device)

    x, weight = random(size, size), random(size, size)
    yield f"linear {size} x {size} x {size}", partial(tk.linear, x, weight), F.linear, [x, weight]

    heads = [random(1, 16 if device.type == "cuda" else 2, size, 128) for _ in "qkv"]
    ours = partial(tk.scaled_dot_product_attention, *heads, is_causal=True)
    yield f"causal attention, {size} keys", ours, partial(F.scaled_dot_product_attention, is_causal=True), heads

    x, codes = random(1, size), tk.quantize(random(4 * size, size), bits=4)
    ours = partial(tk.quantized_linear, x, codes)
    yield f"4-bit linear 1 x {4 * size} x {size}", ours, F.linear, [x, codes.dequantize()]


def build(folder: Path, device: torch.device) -> None:
    """The kernels of the three calls: for the GPU present, or else for an A100."""
    card = card_of(device) if device.type == "cuda" else CARDS["A100"]
    calls = [ours for _, ours, _, _ in cases(torch.device("cpu"), 256)]
    folder.mkdir(parents=True, exist_ok=True)
    specs = [kernel.spec for call in calls for kernel in trace(call, Target(card, "sm_80"))]
    for spec in specs:
        add_spec(folder / "list.json", spec)
    options = [f"--out={folder}", f"--list={folder / 'list.json'}"]
    options += [f"--card={card.name}:{card.capability}:{card.multiprocessors}"]
    for arch in dict.fromkeys(["sm_80", arch_for(card) if device.type == "cuda" else "sm_80"]):
        print(f"Building the kernels for {arch} ({card.name})", flush=True)
        if subprocess.run([sys.executable, "-m", "tir_kernels", "build", f"--arch={arch}", *options]).returncode:
            sys.exit(1)


def microseconds(call: Call, device: torch.device, repeats: int = 20) -> float:
    """On a GPU, of replays of a CUDA graph, so that Python's share does not hide the kernel's."""
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                call()
    timed, calls = (graph.replay, repeats) if device.type == "cuda" else (call, 1)
    timer = Timer("timed()", globals={"timed": timed}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange().median / calls * 1e6


def main(folder: Path) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    os.environ["TIR_KERNELS_PATH"] = str(folder)
    build(folder, device)
    if device.type == "cuda":
        print(f"\nRunning the {arch_for(card_of(device))} kernels on {card_of(device).name}, in float16.")
    else:
        print(
            "\nThere is no GPU, so the same definitions run on the CPU. Their speed says nothing of the GPU kernels'."
        )
    print(f"{'':34}{'error':>10}{'tir-kernels':>16}{'PyTorch':>16}")
    errors = []
    for title, ours, theirs, arguments in cases(device, 4096 if device.type == "cuda" else 256):
        exact = theirs(*(argument.double() for argument in arguments))
        errors.append(((ours() - exact).abs().max() / exact.abs().max()).item())
        theirs(*arguments)  # PyTorch sets its libraries up on the first call, which a graph cannot capture
        times = [microseconds(call, device) for call in (ours, partial(theirs, *arguments))]
        print(f"{title:34}{errors[-1]:10.1e}{times[0]:13.1f} us{times[1]:13.1f} us")
    print(
        "The error is the largest against float64, over the largest output. PyTorch's weights are float16 throughout."
    )
    return int(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
