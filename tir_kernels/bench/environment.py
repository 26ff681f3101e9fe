"""What a result must name to be repeated: the card, the driver, the libraries and the commit."""

import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

UNKNOWN = "unknown"
ROOT = Path(__file__).resolve().parents[2]


def first_line(*command: str) -> str:
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return UNKNOWN
    return output.partition("\n")[0].strip() or UNKNOWN


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def checkout_commit() -> str:
    """An installed copy may lie inside some other project's repository, whose commit says nothing about it."""
    if not (ROOT / ".git").exists():
        return UNKNOWN
    return first_line("git", "-C", str(ROOT), "describe", "--always", "--dirty")


def describe(device: torch.device, commit: str | None = None) -> dict[str, str]:
    return {
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "driver": first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "commit": commit or checkout_commit(),
        "date": datetime.now(UTC).date().isoformat(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": str(torch.version.cuda),
        "cuDNN": str(torch.backends.cudnn.version()),
        **{name: version(name) for name in ("tir-kernels", "apache-tvm", "apache-tvm-ffi")},
        **{name: os.environ[name] for name in ("TIR_KERNELS_ARCH",) if name in os.environ},
    }
