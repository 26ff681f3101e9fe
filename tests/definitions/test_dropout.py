import pytest
import torch
from tvm import tirx
from tvm.script.ir_builder import tirx as T

import tir_kernels as tk
from tests.ops.inputs import F16, seeded
from tests.simulator import simulated
from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.dropout import philox

# Philox4x32-10 in Random123's kat_vectors: a counter and a key, and their four words.
KNOWN_ANSWERS = [
    ([0, 0, 0, 0, 0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 6, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("given", "answer"), KNOWN_ANSWERS, ids=["zeros", "ones", "pi"])
def test_philox_gives_the_published_answers(given, answer):
    with blocks.kernel("draw") as builder:
        Given, Words = blocks.tensor("Given", (6,), "int32"), blocks.tensor("Words", (4,), "int32")
        with blocks.block("draw", blocks.MAP, (1,)):
            for n, word in enumerate(philox([Given[n] for n in range(4)], [Given[4], Given[5]])):
                T.buffer_store(Words, word.astype("int32"), [n])
    words = torch.zeros(4, dtype=torch.int32)
    tirx.build(builder.get(), target="llvm")(torch.tensor(given).int(), words)
    assert (words.long() % 2**32).tolist() == answer


def test_scheduled_kernel_drops_the_same_weights_as_the_definition():
    q, v = torch.zeros(2, 3, 70, 64, dtype=F16), torch.eye(64, dtype=F16).expand(2, 3, 64, 64)
    weights = seeded(tk.attention)(q, v, v, dropout_p=0.5)
    with simulated():
        assert torch.equal(seeded(tk.attention)(q, v, v, dropout_p=0.5), weights)
    assert 0.45 < (weights == 0).float().mean() < 0.55
