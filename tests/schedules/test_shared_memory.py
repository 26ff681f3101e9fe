"""The runtime chooses configs by `Config.shared_bytes`, without TVM. That figure has to hold for the emitted kernel."""

import random
import re

import pytest

from tests.schedules.catalog import chosen, every_kernel, kind, one_of_each, parameters, specs
from tests.simulator import source_of
from tir_kernels.specs import CARDS

LEAST = 101_376  # what sm_86 and sm_89 give a thread block
DEFAULT = 48 * 1024  # what every card does


def asked_for(kernel):
    """The dynamic shared memory in the launcher."""
    source = source_of(kernel)
    assert not re.search(r"(?<!extern )__shared__", source), "static shared memory would go uncounted"
    (variable,) = re.findall(r"\.dynamicSmemBytes = (\w+);", source) or ["0"]
    return int(variable if variable.isdigit() else re.search(rf"{variable} = \(int64_t\)(\d+);", source)[1])


def promised(kernel):
    return kernel.config.shared_bytes(kernel.spec) if hasattr(kernel.config, "shared_bytes") else DEFAULT


def sample(count):
    """Of each kind, the plainest kernel, which other tests emit too, and `count` others at random."""
    groups = {}
    for kernel in every_kernel():
        groups.setdefault(kind(kernel), []).append(kernel)
    rng = random.Random(0)
    return [[group[0], *rng.sample(group[1:], min(count, len(group) - 1))] for group in groups.values()]


GROUPS = sample(8)
SAMPLED = [kernel for group in GROUPS for kernel in group]


@pytest.mark.parametrize("kernel", parameters(SAMPLED, [kernel for group in GROUPS for kernel in group[:2]]))
def test_kernel_asks_for_no_more_than_its_config_says(kernel):
    assert asked_for(kernel) <= promised(kernel)


@pytest.mark.parametrize(
    ("card", "arch", "limit"),
    [("A10", "sm_80", LEAST), ("L4", "sm_80", LEAST), ("A100", "sm_80", 166_912), ("H100", "sm_90a", 232_448)],
)
def test_every_spec_has_kernels_that_fit_the_card(card, arch, limit):
    assert CARDS[card].shared_bytes == limit
    kernels = chosen(specs(every_pair=True), [CARDS[card]], arch)
    assert [str(kernel) for kernel in kernels if promised(kernel) > limit] == []


def test_fullest_kernels_for_sm_86_really_fit():
    kernels = sorted(chosen(specs(), [CARDS["A10"]], "sm_80"), key=promised, reverse=True)
    for kernel in one_of_each(kernels, lambda kernel: kernel.spec.operator):
        assert asked_for(kernel) <= LEAST, kernel
