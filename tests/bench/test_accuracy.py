import math

import pytest
import torch

from tir_kernels.bench.accuracy import error, errors

EXACT = torch.tensor([1.0, 0.5], dtype=torch.float64)
ULP = 2**-10


def half(*values):
    return torch.tensor(values, dtype=torch.float16)


def test_tolerance_is_twice_the_plain_error_plus_an_ulp():
    assert error(half(1, 0.5 + 7 * ULP), EXACT, half(1 + 3 * ULP, 0.5)) == 1
    assert error(half(1, 0.5 + 2 * ULP), EXACT, EXACT.half()) == 2


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nan_or_infinity_passes_only_where_the_reference_has_it(value):
    special = half(1, value)
    assert error(special, EXACT, EXACT.half()) == math.inf
    assert error(EXACT.half(), special.double(), special) == math.inf
    assert error(special, special.double(), special) == 0


def test_overflow_in_plain_pytorch_does_not_excuse_an_error():
    assert error(half(1, 9), EXACT, half(1, math.inf)) > 1


@pytest.mark.parametrize("actual", [half(1), EXACT.float()])
def test_wrong_shape_or_dtype_is_refused(actual):
    with pytest.raises(ValueError, match=r"expected torch\.float16 \[2\]"):
        error(actual, EXACT, EXACT.half())


def test_wrong_gradient_is_found_behind_a_right_output():
    x = torch.linspace(1, 2, 50).half().requires_grad_()
    found = errors(lambda x: x * x.detach(), lambda x: x * x, x)
    assert found["output 0"] <= 1 < found["gradient of input 0"]
