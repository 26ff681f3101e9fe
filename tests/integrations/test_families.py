"""Windows, softcap, sinks, padding and caches against eager attention, in small models of real families."""

import pytest
import torch

import tir_kernels as tk
from tests.integrations.models import assert_close, padded, small, switched, transformers
from tests.ops.marks import native
from tir_kernels.integrations.transformers import attention as integration
from tir_kernels.ops.tensors import in_vectors

pytestmark = native
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss"]


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of an operator."""
    made = []
    for name in ("attention", "varlen_attention"):

        def noting(*inputs, name=name, operator=getattr(integration, name), **options):  # noqa: B008
            made.append({"operator": name, "mask": None, **options})
            return operator(*inputs, **options)

        monkeypatch.setattr(integration, name, noting)

    def noting_keys(function, query, key, value, mask, *options, replayed=integration.replayed):
        made.append({"operator": "attention", "mask": mask})
        return replayed(function, query, key, value, mask, *options)

    monkeypatch.setattr(integration, "replayed", noting_keys)
    return made


def gradients(model, batch):
    real = batch["attention_mask"].bool()
    model.zero_grad()
    model(**batch).logits[real].square().mean().backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize("side", [None, "left", "right", "middle"])
@pytest.mark.parametrize("family", [*DECODERS, "modernbert"])
@pytest.mark.parametrize("alone", [False, True], ids=["batched", "entry by entry"])
@torch.no_grad()
def test_logits_of_padded_batches(device, family, side, alone, calls, monkeypatch):
    if alone:
        monkeypatch.setattr(integration, "ENTRY_ALONE", 0)
    model, batch = small(family, device), padded(device, side)
    real = batch["attention_mask"].bool()
    logits = switched(model)(**batch).logits
    assert_close(logits[real], model(**batch).logits[real])
    assert logits.isfinite().all()
    assert calls and all(call["mask"] is None or call["mask"].shape[2] == 1 for call in calls)
    if side is None or (alone and side == "right"):
        assert all(call["mask"] is None for call in calls)


@pytest.mark.parametrize("alone", [0, 2**62])
@torch.no_grad()
def test_padding_on_the_right_gets_eagers_logits_too(device, alone, monkeypatch):
    monkeypatch.setattr(integration, "ENTRY_ALONE", alone)
    model, batch = small("llama", device), padded(device, "right")
    assert_close(switched(model)(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(("family", "alone"), [("llama", 2**62), ("mistral", 0), ("gpt_oss", 0)])
@pytest.mark.parametrize("side", ["left", "right"])
def test_gradients(device, family, alone, side, monkeypatch):
    monkeypatch.setattr(integration, "ENTRY_ALONE", alone)
    model, batch = small(family, device), padded(device, side)
    assert_close(gradients(switched(model), batch), gradients(model, batch))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    model, batch = small("llama", device).train(), padded(device, "left")
    ours = switched(model)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(ours, batch), gradients(model, batch))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("family", DECODERS)
def test_greedy_generation(device, family, side, cache):
    model, batch = small(family, device), padded(device, side, (6, 3, 5))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "disable_compile": True}
    options |= {"cache_implementation": cache, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (torch.stack(each.generate(**batch, **options).logits) for each in (switched(model), model))
    assert_close(ours, theirs)


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_prompt_in_chunks(device, family, cache):
    model, batch = small(family, device), padded(device, "left")
    ours, ids, mask = switched(model), batch["input_ids"], batch["attention_mask"]
    kept = getattr(transformers, cache)(config=ours.config, **{"max_cache_len": 40} if cache == "StaticCache" else {})
    ends = [(0, 5), (5, 16), (16, 17), (17, 24)]
    chunks = [ours(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=kept).logits for a, b in ends]
    assert_close(torch.cat(chunks, 1)[mask.bool()], model(**batch).logits[mask.bool()])


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("told", ["positions", "offsets", "both"])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(device, family, told, calls):
    model, ids = small(family, device), padded(device, None, (30,))["input_ids"]
    lengths, offsets = [11, 1, 18], torch.tensor([0, 11, 12, 30], device=device)
    options = {"position_ids": torch.cat([torch.arange(n, device=device) for n in lengths])[None]}
    options["use_cache"] = told == "offsets"  # with a cache, transformers does not look for sequences
    if told != "positions":
        options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 18, "max_length_k": 18}
    apart = torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1)
    assert_close(switched(model)(ids, **options).logits, apart)
    assert family == "mistral" or {call["operator"] for call in calls} == {"varlen_attention"}


@torch.no_grad()
def test_a_users_own_mask_is_the_whole_rule(device):
    model, ids = small("llama", device), padded(device, None)["input_ids"]
    mask = torch.randn(3, 1, 24, 24, device=device)
    assert_close(switched(model)(ids, attention_mask=mask).logits, model(ids, attention_mask=mask).logits)


@torch.no_grad()
def test_t5s_position_bias_beside_padding(device):
    tk.register_transformers()
    sizes, logits = {"vocab_size": 96, "d_model": 128, "d_ff": 192, "num_layers": 1, "num_heads": 2}, []
    batch = padded(device, "right")
    for kind in ("tir_kernels", "eager"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.T5Config(**sizes), attn_implementation=kind)
        logits.append(model.to(device).eval()(**batch, decoder_input_ids=batch["input_ids"][:, :5]).logits)
    assert_close(*logits)


@torch.no_grad()
def test_compiles_as_one_graph_that_keeps_the_band(device):
    model, graphs = small("mistral", device, num_hidden_layers=1), []
    compiled = torch.compile(switched(model), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for lengths in ((24, 9), (30, 31), (40, 3)):
        batch = padded(device, "right", lengths)
        real = batch["attention_mask"].bool()
        assert_close(compiled(**batch, use_cache=False).logits[real], model(**batch).logits[real])
    masks = [node.args[3] for node in graphs[0].graph.nodes if node.target is torch.ops.tir_kernels.attention.default]
    assert len(graphs) == 2 and {mask.meta["example_value"].shape[2] for mask in masks} == {1}
    torch.compiler.reset()


@pytest.mark.parametrize("lengths", [(6,), (6, 3)])
def test_static_decoding_compiles_as_one_graph_that_copies_no_mask(device, lengths):
    model, batch, graphs = small("llama", device, num_hidden_layers=1), padded(device, "left", lengths), []
    config = transformers.CompileConfig(fullgraph=True, backend=lambda graph, _, **__: graphs.append(graph) or graph)
    config._compile_all_devices = True
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    ours = switched(model).generate(**batch, **options, cache_implementation="static", compile_config=config)
    assert_close(torch.stack(ours.logits), torch.stack(model.generate(**batch, **options).logits))
    (call,) = [x for graph in graphs for x in graph.graph.nodes if x.target is torch.ops.tir_kernels.attention.default]
    assert call.args[3].meta["example_value"].shape[3] == 16
    torch.compiler.reset()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_no_layer_of_a_padded_generation_has_to_copy_its_mask(device, family, cache, calls):
    ours, batch = switched(small(family, device)), padded(device, "left", (6, 3))
    ours.generate(**batch, max_new_tokens=3, min_new_tokens=3, cache_implementation=cache, disable_compile=True)
    assert calls and all(in_vectors(call["mask"]) is call["mask"] for call in calls)


@pytest.mark.parametrize("name", integration.UNSUPPORTED)
def test_option_that_would_be_ignored_is_refused(device, name):
    x = torch.ones(1, 2, 4, 64, device=device)
    with pytest.raises(ValueError, match=f"{name} is given"):
        integration.attention_forward(torch.nn.Module(), x, x, x, None, **{name: x})


@pytest.mark.parametrize(("L", "S", "first"), [(9, 9, 0), (1, 9, 8), (5, 9, 4), (9, 8, 0)])
def test_window_with_no_mask(device, L, S, first):
    q, k, v = (torch.randn(1, 2, length, 64, device=device) for length in (L, S, S))
    behind = torch.arange(first, first + L, device=device)[:, None] - torch.arange(S, device=device)
    output, _ = integration.attention_forward(torch.nn.Module(), q, k, v, None, is_causal=True, sliding_window=3)
    assert_close(output, tk.attention(q, k, v, mask=(behind >= 0) & (behind < 3)).transpose(1, 2))
