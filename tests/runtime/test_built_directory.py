import shlex
import shutil
import warnings

import pytest
import torch

import tir_kernels as tk
from tests.programs import LINEAR, python, without_tvm
from tir_kernels import runtime
from tir_kernels.compiler.store import compiler_digest
from tir_kernels.compiler.toolkit import BuildError

X = torch.ones(3, 16, dtype=torch.float16)


def follow(message, number=0):
    """Runs a command that a message gives."""
    commands = [shlex.split(line) for line in str(message).splitlines() if line.startswith("  tir-kernels ")]
    python("-m", "tir_kernels", *commands[number][1:])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    python(
        "-m", "tir_kernels", "build", "--arch=cpu", f"--out={folder}", '--spec={"operator":"gemm","dtype":"float16"}'
    )
    return folder


@pytest.fixture
def built(original, cold, tmp_path, monkeypatch):
    folder = shutil.copytree(original, tmp_path / "it's [moved] $HOME")
    monkeypatch.setenv("TIR_KERNELS_PATH", str(folder))
    monkeypatch.setenv("TIR_KERNELS_JIT", "0")
    return folder


def make_stale(folder):
    for path in folder.glob("*.so"):
        path.rename(path.with_name(path.name.replace(compiler_digest(), "0" * 12)))
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(compiler_digest(), "0" * 12))


def test_runs_with_only_torch_and_tvm_ffi(built, cold, tmp_path):
    others = {"platformdirs", "rich", "typer", "safetensors", "matplotlib"}
    program = f"import sys; sys.modules.update(dict.fromkeys({others})){LINEAR}"  # None there makes an import fail
    python("-c", program, PATH="", TIR_KERNELS_JIT=1, **without_tvm(tmp_path))
    assert not cold.exists()


def test_miss_with_no_tvm_gives_the_build_command(cold, tmp_path):
    output = python("-c", LINEAR, status=1, **without_tvm(tmp_path))
    assert "needs TVM" in output and "tir-kernels build --arch cpu" in output


def test_command_for_a_missing_kernel_works(built):
    with pytest.raises(BuildError, match="TIR_KERNELS_JIT=0") as error:
        tk.linear(X, X, X[:, 0])
    follow(error.value)
    assert tk.linear(X, X, X[:, 0]).eq(17).all()
    assert tk.linear(X, X).eq(16).all()


def test_stale_module_is_named_and_its_command_rebuilds_it(built):
    make_stale(built)
    with pytest.raises(BuildError, match=r"-000000000000\.so is stale") as error:
        tk.linear(X, X)
    follow(error.value)
    assert tk.linear(X, X).eq(16).all()
    assert not list(built.glob("*-000000000000.so"))


def test_damaged_module_is_named_and_compiled_afresh(built, cold, monkeypatch):
    for path in built.glob("*.so"):
        path.write_bytes(path.read_bytes()[:4096])
    monkeypatch.delenv("TIR_KERNELS_JIT")
    with pytest.warns(UserWarning, match=r"\.so is damaged"):
        assert tk.linear(X, X).eq(16).all()
    assert list(cold.rglob("*.so"))


def test_later_directory_serves_when_an_earlier_is_stale(built, original, monkeypatch):
    make_stale(built)
    monkeypatch.setenv("TIR_KERNELS_PATH", f"{built}:{original}")
    runtime.forget()
    with warnings.catch_warnings(action="error"):
        assert tk.linear(X, X).eq(16).all()
