"""The package as a user gets it: installed from a wheel or a git URL, and run far from the checkout."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from tests.programs import ROOT, without_tvm

# Not by `find_spec`: looking pip up makes setuptools withdraw its distutils, and Inductor then fails in this process.
INSTALLED = {each.name for each in distributions()}
pytestmark = pytest.mark.skipif(not {"pip", "setuptools"} <= INSTALLED, reason="needs pip and setuptools")

OFFLINE = "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
APP = """
import torch, tir_kernels as tk
x = torch.arange(2 * 8 * 64.0).view(1, 2, 8, 64).remainder(5).half().to("cuda" if torch.cuda.is_available() else "cpu")
assert torch.equal(tk.linear(x, x[0, 0]).double(), x.double() @ x[0, 0].double().T)
expected = torch.nn.functional.scaled_dot_product_attention(*[x.double()] * 3)
assert (tk.scaled_dot_product_attention(x, x, x) - expected).abs().max() < 2**-8
print(torch.__version__, tk.__file__)
"""


def run(*command, cwd, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("tir_kernels", "schedules"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, shutil.copytree(source, folder / "copy", True), cwd=folder)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target=site", *folder.glob("*.whl"), cwd=folder)
    return folder / "site"


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("git")
    repository = shutil.copytree(source, folder / "repository", symlinks=True)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --no-gpg-sign -m copy"):
        run("git", *words.split(), cwd=repository)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target=site", f"git+{repository.as_uri()}", cwd=folder)
    return folder / "site"


def files(package):
    """os.walk, because it can follow the checkout's link to schedules/."""
    walk = ((top, names) for top, _, names in os.walk(package, followlinks=True) if "__pycache__" not in top)
    return {os.path.relpath(f"{top}/{name}", package) for top, names in walk for name in names}


@pytest.mark.parametrize("route", ["from_wheel", "from_git"])
@pytest.mark.parametrize(
    "operators", [["linear"], pytest.param([], marks=pytest.mark.exhaustive)], ids=["linear", "every operator"]
)
def test_installs_whole_and_passes_its_check(route, operators, request, tmp_path):
    site = request.getfixturevalue(route)
    assert files(site / "tir_kernels") == files(ROOT / "tir_kernels")
    assert not (site / "schedules").exists()
    assert " ok " in run(site / "bin" / "tir-kernels", "check", *operators, cwd=tmp_path, PYTHONPATH=site)


@pytest.fixture(scope="module")
def shipped(from_wheel, tmp_path_factory):
    """The recipe: record what a program needs, and build it. Beside the program lies the user's own schedules.py."""
    home = tmp_path_factory.mktemp("app")
    (home / "app.py").write_text(APP)
    (home / "schedules.py").write_text("raise SystemExit('schedules.py of the user was imported')")
    variables = {"cwd": home, "PYTHONPATH": from_wheel, "CUDA_VISIBLE_DEVICES": ""}
    assert str(from_wheel) in run(sys.executable, "app.py", TIR_KERNELS_RECORD="needed.json", **variables)
    build = "build", "--arch=cpu", "--list=needed.json", "--out=kernels", "--jobs=1"
    run(sys.executable, "-m", "tir_kernels", *build, **variables)
    return home


def run_deployed(python, home, site, folder):
    """With no TVM, no compiler and no cache. Gives PyTorch's version."""
    blocker = without_tvm(folder)["PYTHONPATH"].split(os.pathsep)[0]
    variables = {"PYTHONPATH": f"{blocker}{os.pathsep}{site}", "PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"TIR_KERNELS_PATH": home / "kernels", "TIR_KERNELS_CACHE": folder / "cache", "TIR_KERNELS_JIT": 0}
    version, path = run(python, "app.py", cwd=home, **variables).split(maxsplit=1)
    assert path.startswith(str(site)) and not (folder / "cache").exists()
    return version


def test_recorded_and_built_directory_runs_with_no_tvm_and_no_compiler(shipped, from_wheel, tmp_path):
    run_deployed(sys.executable, shipped, from_wheel, tmp_path)


@pytest.mark.skipif("OTHER_PYTHON" not in os.environ, reason="set OTHER_PYTHON to a Python with another PyTorch")
def test_one_directory_serves_two_releases_of_pytorch(shipped, from_wheel, tmp_path):
    pythons = sys.executable, os.environ["OTHER_PYTHON"]
    assert len({run_deployed(python, shipped, from_wheel, tmp_path) for python in pythons}) == 2
