"""Where a test runs. A new spec costs seconds to build on the simulator, so it takes one of each kind of kernel."""

import pytest

native = pytest.mark.devices("cpu", "cuda")
gpu_only = pytest.mark.devices("cuda")
cpu_only = pytest.mark.devices("cpu")
