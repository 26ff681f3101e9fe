import warnings

from tir_kernels import kinds
from tir_kernels.runtime import records


def test_shipped_records_all_apply_and_add_at_most_one_kernel_to_a_spec():
    added = {}
    for path in records.SHIPPED.glob("*.json"):
        with warnings.catch_warnings(action="error"):
            for record in records.read(path):
                card, kernel = record.card, record.kernel
                if kernel not in kinds.kernels_for(kernel.spec, card, kernel.arch):
                    added.setdefault((card, kernel.spec, kernel.arch), set()).add(kernel)
    assert added and not [key for key, kernels in added.items() if len(kernels) > 1]
