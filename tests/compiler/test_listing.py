import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tir_kernels.compiler import listing, manifest
from tir_kernels.kinds import KINDS
from tir_kernels.specs import Attention, Gemm, GemmConfig, Kernel, QuantizedMatmul
from tir_kernels.specs.attention import HEAD_DIMS
from tir_kernels.specs.kernel import CHOICES

# As the first release wrote it. This text must stay readable.
VERSION_1 = """{
  "version": 1,
  "specs": [
    {"operator": "attention", "dtype": "bfloat16", "head_dim": 128, "value_dim": 128, "softcap": true},
    {"operator": "gemm", "dtype": "float16", "addend": "bias"},
    {"operator": "quantized_matmul", "dtype": "float16", "group_size": null}
  ]
}
"""
SPECS = [
    Attention("bfloat16", head_dim=128, value_dim=128, softcap=True),
    Gemm("float16", addend="bias"),
    QuantizedMatmul("float16", group_size=None),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_reads_however_an_editor_saved_it(encoding, newline, tmp_path):
    (tmp_path / "list").write_text(VERSION_1, encoding=encoding, newline=newline)
    assert listing.read_specs(tmp_path / "list") == SPECS


def test_every_operator_survives_writing(tmp_path):
    def plainest(spec_type):
        dtypes = spec_type.__dataclass_fields__["dtype"].metadata[CHOICES]
        return spec_type(dtypes[0])

    specs = [*SPECS, *(plainest(kind.spec_type) for kind in KINDS.values())]
    for spec in specs:
        listing.add_spec(tmp_path / "list", spec)
    assert set(listing.read_specs(tmp_path / "list")) == set(specs)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2, and this release reads up to 1"),
        ('"version": 1,', "", "not a list of kernels"),
        ('"version": 1', '"version": "1"', 'version is "1", but must be a whole number'),
        ('"specs"', '"kernels"', 'no list named "specs"'),
        ("null}", "null},", "not valid JSON"),
        ('"gemm"', '"conv"', 'spec 2: operator is "conv"'),
        ('"gemm"', '["gemm"]', 'spec 2: operator is ["gemm"]'),
        ('"bfloat16"', '"../../float16"', 'spec 1: dtype is "../../float16"'),
        ('"bias"', '"bias; $(reboot)"', "spec 2: addend is"),
        ('"addend"', '"adend"', "no field 'adend'"),
        ('"dtype": "bfloat16", ', "", "Attention needs dtype"),
        ('"head_dim": 128', '"head_dim": "128"', "must be a whole number"),
        ('"head_dim": 128', '"head_dim": -1', "must be from 0"),
        ("true", "1", "must be true or false"),
        ('"head_dim": 128', '"head_dim": 80', "must be one of 32, 64, 96, 128"),
        ('"bias"', '"none"', "must be one of bias, source, null"),
    ],
)
def test_bad_list_is_refused_by_its_cause(old, new, message, tmp_path):
    (tmp_path / "list").write_text(VERSION_1.replace(old, new))
    with pytest.raises(ValueError, match=re.escape(message)):
        listing.read_specs(tmp_path / "list")


def test_concurrent_writers_lose_no_spec(tmp_path):
    specs = [Attention("float16", head, value) for head in HEAD_DIMS[:3] for value in HEAD_DIMS]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(listing.add_spec, [tmp_path / "list"] * 48, specs * 2))
    assert sorted(listing.read_specs(tmp_path / "list"), key=lambda spec: (spec.head_dim, spec.value_dim)) == specs


def test_manifest_keeps_specs_whose_configs_no_longer_exist(tmp_path):
    gone = {"file": "old.so", "spec": {}, "config": {"gone": 1}, "arch": "sm_70", "compiler": "0" * 12}
    (tmp_path / "manifest.json").write_text(json.dumps(json.loads(VERSION_1) | {"modules": [gone]}))
    kernel = Kernel(Gemm("float32"), GemmConfig(64, 64, 32), "sm_80")
    manifest.extend(tmp_path, [kernel.spec], [kernel])
    assert set(listing.read_specs(tmp_path / "manifest.json")) == {*SPECS, kernel.spec}
    assert manifest.current_kernels(tmp_path) == [kernel]
