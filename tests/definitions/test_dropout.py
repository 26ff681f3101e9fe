import pytest
import torch
from tvm import tirx
from tvm.script.ir_builder import tirx as T

import tir_kernels as tk
from tests.ops.inputs import F16, seeded
from tests.simulator import simulated
from tir_kernels.definitions import blocks
from tir_kernels.definitions.attention.dropout import philox

# Philox2x32-10 in Random123's kat_vectors: a counter, a key, and their two words.
KNOWN_ANSWERS = [
    ([0, 0], 0, [0xFF1DAE59, 0x6CD10DF2]),
    ([0xFFFFFFFF] * 2, 0xFFFFFFFF, [0x2C3F628B, 0xAB4FD7AD]),
    ([0x243F6A88, 0x85A308D3], 0x13198A2E, [0xDD7CE038, 0xF62A4C12]),
]


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(counter, key, answer):
    with blocks.kernel("draw") as builder:
        Counter, Words = blocks.tensor("Counter", (2,), "int32"), blocks.tensor("Words", (2,), "int32")
        words = blocks.temporary("words", (2,), "uint32")
        with blocks.block("draw", blocks.MAP, (1,)):
            philox([Counter[0], Counter[1]], words, (), key)
            for n in range(2):
                T.buffer_store(Words, words[n].astype("int32"), [n])
    words = torch.zeros(2, dtype=torch.int32)
    tirx.build(builder.get(), target="llvm")(torch.tensor(counter).int(), words)
    assert (words.long() % 2**32).tolist() == answer


def test_scheduled_kernel_drops_the_same_weights_as_the_definition():
    q, v = torch.zeros(2, 3, 70, 64, dtype=F16), torch.eye(64, dtype=F16).expand(2, 3, 64, 64)
    weights = seeded(tk.attention)(q, v, v, dropout_p=0.5)
    with simulated():
        assert torch.equal(seeded(tk.attention)(q, v, v, dropout_p=0.5), weights)
    assert 0.45 < (weights == 0).float().mean() < 0.55
