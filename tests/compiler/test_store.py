import shutil
from dataclasses import replace

import pytest

from tir_kernels.compiler import store
from tir_kernels.compiler.store import Store, key
from tir_kernels.specs import Gemm, GemmConfig, Kernel

KERNEL = Kernel(Gemm("float16"), GemmConfig(64, 64, 32), "sm_80")
CONTENT = bytes(range(256)) * 4


def test_key_covers_spec_config_and_arch():
    others = [
        replace(KERNEL, spec=Gemm("float16", addend="bias")),
        replace(KERNEL, config=GemmConfig(64, 64, 32, stages=4)),
        replace(KERNEL, arch="cpu"),
    ]
    assert len({key(kernel) for kernel in [KERNEL, *others]}) == 4


@pytest.mark.parametrize(
    ("name", "decides"),
    [
        ("specs/kernel.py", True),
        ("schedules/sm80/new.py", True),
        ("lowering/new.py", True),
        ("compiler/emit.py", True),
        ("compiler/launcher.h", True),
        ("compiler/pointers.py", True),
        ("compiler/listing.py", False),
        ("runtime/records.py", False),
    ],
)
def test_digest_follows_only_what_decides_the_code(name, decides, tmp_path, monkeypatch):
    copy = shutil.copytree(store.PACKAGE, tmp_path / "elsewhere")
    (copy / name).parent.mkdir(parents=True, exist_ok=True)
    (copy / name).write_text("changed")
    before = store.compiler_digest()
    monkeypatch.setattr(store, "PACKAGE", copy)
    assert (store.compiler_digest.__wrapped__() != before) == decides


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:500], lambda b: b[:-1], lambda b: b[:9] + b"!" + b[10:], lambda b: bytes(len(b))],
    ids=["emptied", "cut", "one byte short", "one byte changed", "zeroed"],
)
def test_damaged_file_counts_as_absent(damage, tmp_path):
    folder = Store(tmp_path)
    folder.write(KERNEL, ".so", CONTENT)
    assert folder.read(KERNEL) == CONTENT
    folder.path(KERNEL).write_bytes(damage(folder.path(KERNEL).read_bytes()))
    assert folder.read(KERNEL) is None


def test_renamed_file_does_not_pass_for_another_kernel(tmp_path):
    folder, other = Store(tmp_path), replace(KERNEL, spec=Gemm("bfloat16"))
    folder.write(KERNEL, ".so", CONTENT)
    folder.path(KERNEL).rename(folder.path(other))
    assert not folder.has(other)
