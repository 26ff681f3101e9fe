"""Fresh processes, for what only shows in one: a cold cache, a killed build, a machine without TVM."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LINEAR = """
import torch, tir_kernels as tk
x = torch.arange(48.0).view(3, 16).remainder(5).half()
assert tk.linear(x, x).tolist() == (x.double() @ x.double().T).tolist()
"""


def without_tvm(folder):
    """Variables under which importing TVM fails as if it were not installed, in child processes too."""
    blocker = folder / "without-tvm"
    blocker.mkdir(exist_ok=True)
    (blocker / "tvm.py").write_text("raise ModuleNotFoundError(\"No module named 'tvm'\", name='tvm')")
    return {"PYTHONPATH": os.pathsep.join([str(blocker), str(ROOT), os.environ.get("PYTHONPATH", "")])}


def watched_gcc(folder, first):
    """A PATH whose gcc runs a line of shell, then the real one."""
    folder.mkdir()
    (folder / "gcc").write_text(f'#!/bin/sh\n{first}\nexec {shlex.quote(shutil.which("gcc"))} "$@"\n')
    (folder / "gcc").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def start(*arguments, before=None, **variables):
    """Python, in a process group of its own. The new process calls `before` first."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=before,
        start_new_session=True,
    )


def finish(process, status=0):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == status, output
    return output


def python(*arguments, status=0, **variables):
    return finish(start(*arguments, **variables), status)
