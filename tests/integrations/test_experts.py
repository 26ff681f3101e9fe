"""Small random mixtures of experts on our kernels, dense and quantized, against transformers' eager loop."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import DECODER, OPTIONS, assert_close, logits_of, transformers
from tests.integrations.test_loading import shard, unshard, write
from tests.ops.marks import native
from tests.programs import finish, start
from tir_kernels.quantization.experts import QuantStack, is_experts

exhaustive = pytest.mark.exhaustive
FOUR = {**DECODER, "intermediate_size": 64, "num_hidden_layers": 1, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 2}
MIXTURES = {
    "qwen3_moe": {**FOUR, "num_experts": 4, "moe_intermediate_size": 64},
    "mixtral": {**FOUR, "num_local_experts": 4},
    "gpt_oss": {**FOUR, "num_local_experts": 4, "swiglu_limit": 1.5},
    "deepseek_v3": {**FOUR, **LATENT, **DEEPSEEK, "moe_intermediate_size": 64},
    "olmoe": {**FOUR, "num_experts": 4},
}
FAMILIES = ["qwen3_moe", *(pytest.param(name, marks=exhaustive) for name in list(MIXTURES)[1:])]
ONLY_EXPERTS = {**OPTIONS, "skip": ["lm_head", "self_attn"]}  # so that the router's input stays, and its choices


def mixture(family, device="cpu", dtype=torch.float16):
    config = transformers.AutoConfig.for_model(family, **MIXTURES[family])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.3)
    return model.to(device, dtype).eval()


def using(model, implementation):
    tk.register_transformers()
    model = copy.deepcopy(model)
    model.set_experts_implementation(implementation)
    return model


def experts_of(model):
    return next(filter(is_experts, model.modules()))


def gradients(model):
    logits_of(model, gradients=True).square().mean().backward()
    return {name: x.grad.float() for name, x in model.named_parameters() if x.grad is not None}


def assert_close_in_16_bits(actual, expected):
    """A few ulps of float16, which both are computed in."""
    assert (actual - expected).abs().max() <= 2**-7 * expected.abs().max()


def quantized(family, device="cpu"):
    return tk.quantize_model(mixture(family, device), **ONLY_EXPERTS)


@native
@exhaustive
@pytest.mark.parametrize("family", MIXTURES)
def test_logits_and_gradients_are_eagers(device, family):
    eager = mixture(family, device, torch.float32)
    ours = using(eager, "tir_kernels")
    assert_close(logits_of(ours), logits_of(eager))
    actual, expected = gradients(ours), gradients(eager)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name])


@pytest.mark.parametrize(
    "flags",
    [
        {},
        pytest.param({"has_gate": False, "has_bias": True}, marks=exhaustive),
        pytest.param({"is_transposed": True, "has_post_expert_norm": True}, marks=exhaustive),
        pytest.param({"gate": lambda both: both.chunk(2, -1)[0].softmax(-1)}, marks=exhaustive),
    ],
)
def test_every_flag_of_the_interface_is_honoured(flags):
    """Against transformers' own `batched_mm`, with ids that name other ranks' experts."""
    module = experts_of(mixture("mixtral"))
    vars(module).update(flags, _is_expert_parallel=True, _apply_post_expert_norm=lambda y, ids: y.tanh() * ids[:, None])
    module.up_proj = torch.nn.Parameter(module.gate_up_proj[:, :64].detach())
    module.up_proj_bias, module.down_proj_bias = torch.randn(4, 64).half(), torch.randn(4, 128).half()
    if "gate" in flags:
        module._apply_gate = flags["gate"]
    if module.is_transposed:
        module.gate_up_proj.data, module.down_proj.data = module.gate_up_proj.data.mT, module.down_proj.data.mT
    x, ids = torch.randn(9, 128).half(), torch.randint(5, (9, 2))
    tk.register_transformers()
    results = []
    for module.config._experts_implementation in ("tir_kernels", "batched_mm"):
        with torch.no_grad():
            results.append(module(x, ids, torch.where(ids < 4, 0.5, 0).half()))
    assert_close_in_16_bits(*results)


@native
@pytest.mark.parametrize("family", FAMILIES)
def test_quantizing_covers_experts_and_leaves_routers(device, family):
    floats = mixture(family, device)
    model = tk.quantize_model(copy.deepcopy(floats), **ONLY_EXPERTS)
    before, after = experts_of(floats), experts_of(model)
    assert model.config._experts_implementation == "tir_kernels"
    assert (
        sum(x.nbytes for x in (*after.parameters(), *after.buffers())) < sum(x.nbytes for x in before.parameters()) / 3
    )
    assert (after.down_proj - before.down_proj).abs().max() < before.down_proj.abs().max() / 14
    routers = [name for name in floats.state_dict() if name.endswith(("mlp.gate.weight", "router.weight"))]
    assert routers and all(torch.equal(model.state_dict()[name], floats.state_dict()[name]) for name in routers)
    assert_close_in_16_bits(logits_of(model), logits_of(using(model, "eager")))


@pytest.mark.parametrize("family", FAMILIES)
def test_quantizing_on_load_saving_and_loading(tmp_path, family):
    floats = mixture(family)
    floats.save_pretrained(tmp_path / "floats")
    model = tk.quantize_model(floats, **ONLY_EXPERTS)
    load = lambda name, **options: type(model).from_pretrained(tmp_path / name, attn_implementation="eager", **options)  # noqa: E731
    on_load = load("floats", quantization_config=tk.QuantizationConfig(**ONLY_EXPERTS))
    model.save_pretrained(tmp_path / "in place")
    on_load.save_pretrained(tmp_path / "on load")
    by_us = tk.load_quantized(tmp_path / "in place")
    by_us.set_attn_implementation("eager")
    for loaded in (on_load, load("in place"), load("on load"), by_us):
        assert sum(isinstance(x, QuantStack) for x in loaded.modules()) == 2
        assert torch.equal(experts_of(loaded).gate_up_proj, experts_of(model).gate_up_proj)
        assert_close_in_16_bits(logits_of(loaded), logits_of(model))
    assert type(experts_of(on_load.dequantize()).down_proj) is torch.nn.Parameter


def test_copies_states_and_casts():
    model, other = quantized("qwen3_moe"), quantized("qwen3_moe")
    expected = logits_of(model)
    other.load_state_dict(model.state_dict())
    for each in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).float().half()):
        assert experts_of(each).quantized_down_proj.bits == 4
        assert_close_in_16_bits(logits_of(each), expected)
    assert experts_of(copy.deepcopy(model).to("meta")).down_proj.device.type == "meta"


def test_state_whose_experts_are_floats_loads_as_it_was_saved():
    """As release 0.1.0 wrote them."""
    floats, model = mixture("qwen3_moe"), quantized("qwen3_moe")
    model.load_state_dict(floats.state_dict())
    assert torch.equal(logits_of(using(model, "eager")), logits_of(floats))


def test_model_made_on_the_meta_device_takes_a_state():
    model = quantized("qwen3_moe")
    for assign in (False, True):
        empty = tk.quantize_model(mixture("qwen3_moe", "meta"), **ONLY_EXPERTS)
        (empty if assign else empty.to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
        assert all(x.is_cpu and not x.is_meta for x in empty.parameters())
        assert torch.equal(experts_of(empty).down_proj, experts_of(model).down_proj)


def test_initializing_a_quantized_model_again_keeps_its_weights():
    model = tk.quantize_model(mixture("qwen3_moe"), **OPTIONS)
    before = copy.deepcopy(model.state_dict())
    model.init_weights()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_transformers_that_does_not_know_us_refuses_quantized_experts(tmp_path):
    """No linear layer is quantized here, so the folder has no marker."""
    model = quantized("qwen3_moe")
    model.save_pretrained(tmp_path / "codes")
    type(model).from_pretrained(tmp_path / "codes").dequantize().save_pretrained(tmp_path / "floats")
    quantizers = transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    implementations = transformers.integrations.moe.ExpertsInterface._global_mapping
    with mock.patch.dict(quantizers), mock.patch.dict(implementations):
        del quantizers["tir_kernels"], implementations["tir_kernels"]
        with pytest.raises(ValueError, match="tir_kernels"):
            type(model).from_pretrained(tmp_path / "codes")
        floats = type(model).from_pretrained(tmp_path / "floats")
    assert torch.equal(experts_of(floats).down_proj, experts_of(model).down_proj)


@exhaustive
def test_pickled_block_runs_in_a_program_that_registers_nothing(tmp_path):
    torch.save(tk.quantize_model(mixture("qwen3_moe").model.layers[0].mlp), tmp_path / "block")
    program = (
        "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)(torch.ones(1, 3, 128).half()).shape)"
    )
    assert "[1, 3, 128]" in finish(start("-c", program, tmp_path / "block"))


def test_tied_experts_share_their_codes():
    first, second = (experts_of(mixture("qwen3_moe")) for _ in range(2))
    second.down_proj = first.down_proj
    tk.quantize_model(torch.nn.ModuleList([first, second]))
    assert first.quantized_down_proj._words is second.quantized_down_proj._words


def test_tied_experts_are_left_on_load(tmp_path, monkeypatch):
    monkeypatch.setitem(MIXTURES["qwen3_moe"], "num_hidden_layers", 2)
    floats = mixture("qwen3_moe")
    copied, original = (f"model.layers.{n}.mlp.experts.down_proj" for n in (1, 0))
    monkeypatch.setattr(type(floats), "_tied_weights_keys", {copied: original})
    floats.config.tie_word_embeddings = True
    state = {name: x for name, x in floats.state_dict().items() if name != copied}
    options = {"config": floats.config, "quantization_config": tk.QuantizationConfig(**ONLY_EXPERTS)}
    model = type(floats).from_pretrained(None, state_dict=state, dtype=torch.float16, **options)
    assert torch.equal(model.get_parameter(copied), state[original])


@pytest.mark.parametrize("special", ["offloaded", "float8"])
def test_experts_that_are_not_plain_weights_are_left(special):
    module = experts_of(mixture("qwen3_moe"))
    if special == "offloaded":
        pytest.importorskip("accelerate").cpu_offload(module, execution_device="cpu")
    else:
        module.to(torch.float8_e4m3fn)
    with pytest.warns(UserWarning) as caught:
        tk.quantize_model(module)
    assert "would be lost: gate_up_proj, down_proj" in str(caught[0].message)
    assert type(module.down_proj) is torch.nn.Parameter


def test_offloading_quantized_experts_by_hand_is_refused():
    with pytest.raises(TypeError, match="device_map"):
        pytest.importorskip("accelerate").cpu_offload(quantized("qwen3_moe"), execution_device="cpu")


@exhaustive
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_offloaded_experts(tmp_path, family):
    floats = mixture(family)
    floats.save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path / "offloaded"}
    model = type(floats).from_pretrained(tmp_path, quantization_config=tk.QuantizationConfig(**ONLY_EXPERTS), **options)
    assert_close_in_16_bits(logits_of(model, "cpu"), logits_of(tk.quantize_model(floats, **ONLY_EXPERTS)))


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("awq", "mixtral"),
        pytest.param("compressed", "qwen3_moe", marks=exhaustive),
        pytest.param("gptq", "olmoe", marks=exhaustive),
    ],
)
def test_checkpoint_with_a_tensor_for_each_expert(tmp_path, monkeypatch, method, family):
    """A GPTQ expert's gate and up have one act-order, as they have one input."""
    monkeypatch.setattr("tests.integrations.test_loading.small", lambda family, dtype: mixture(family))
    monkeypatch.setattr(torch, "randperm", lambda n, **options: torch.arange(n).flip(0).roll(5))
    expected = write(tmp_path, method, family, spared=("lm_head", "self_attn", "mlp.gate", "moe.gate")).half()
    model = tk.load_quantized(tmp_path)
    model.set_attn_implementation("eager")
    for name in ("gate_up_proj", "down_proj"):
        assert torch.equal(getattr(experts_of(model), name), getattr(experts_of(expected), name))
    assert_close_in_16_bits(logits_of(model), logits_of(using(expected, "eager")))

    shard(tmp_path, {name: x for name, x in unshard(tmp_path).items() if ".experts.2." not in name})
    with pytest.raises(ValueError, match="3 of its 4 experts"):
        tk.load_quantized(tmp_path)


@native
@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=exhaustive)])
def test_lora_on_4_bit_experts(device, family):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = peft.prepare_model_for_kbit_training(quantized(family, device))
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, init_lora_weights=False, **targets))
    assert experts_of(model).quantized_down_proj.bits == 4
    eager = copy.deepcopy(model)
    eager.set_experts_implementation("eager")
    actual, expected = gradients(model), gradients(eager)
    assert len(actual) == 6
    for name in expected:
        assert_close_in_16_bits(actual[name], expected[name])

    with pytest.warns(UserWarning, match="now takes 8 bits"):
        merged = copy.deepcopy(model).merge_and_unload()
    wanted = logits_of(model)
    assert (logits_of(using(merged, "eager")) - wanted).norm() < 0.02 * wanted.norm()


@native
@exhaustive
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_compiles_to_one_graph(device, family):
    module = experts_of(quantized(family, device))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for tokens in (1, 9, 20):
        x, ids = torch.randn(tokens, 128).half().to(device), torch.randint(4, (tokens, 2)).to(device)
        with torch.no_grad():
            assert torch.equal(compiled(x, ids, x[:, :2]), module(x, ids, x[:, :2]))


@exhaustive
def test_warm_up_builds_all_that_generating_launches(monkeypatch):
    model, built, asked = quantized("qwen3_moe"), set(), set()
    monkeypatch.setattr("tir_kernels.runtime.build_ahead", lambda specs, device: built.update(specs))
    tk.warm_up(model)
    select = tk.runtime.select
    monkeypatch.setattr("tir_kernels.runtime.select", lambda spec, *others: asked.add(spec) or select(spec, *others))
    model.generate(torch.arange(3, 12)[None], max_new_tokens=3, min_new_tokens=3)
    assert asked and asked <= built


@exhaustive
def test_expert_parallelism_on_two_processes(tmp_path):
    mixture("qwen3_moe").save_pretrained(tmp_path)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    ranks = [
        start("-m", "tests.integrations.expert_ranks", tmp_path, RANK=str(n), LOCAL_RANK=str(n), **variables)
        for n in range(2)
    ]
    try:
        assert all("all passed" in finish(rank) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
