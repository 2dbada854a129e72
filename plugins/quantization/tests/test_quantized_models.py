"""Checkpoints that each format's library wrote, against transformers with that library's decoding.

They share one file, so that one process imports those libraries.
"""

import json
import re

import peft
import pytest
import torch
import transformers
from library_files import FORMATS, SPARSE_FORMATS
from safetensors.torch import load_file

from corellm import LoRARequest, SamplingParams, StructuredOutputsParams
from corellm.errors import ModelLoadError
from corellm.layers import projections
from corellm.testing import assert_matches, metric, reference_model, tiny_checkpoint

Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"
ON_GPU = {"device": "cuda", "dtype": "float16", "max_num_seqs": 4}


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def quantized_names(llm):
    def find(model):
        return {part.name for layer, part in projections(model, experts=True) if layer.storage}

    return llm.apply_model(find)[0]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(written, compare, name):
    compare(*written(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_in_graphs(written, compare, name):
    """In the longer steps, some formats round their activations to 8 bits.

    The same rounding in transformers moves a log-probability of these models by up to about 0.45.
    """
    compare(*written(name), 0.1, max_num_batched_tokens=16, **ON_GPU)
    compare(*written(name), 0.5, **ON_GPU)


@pytest.mark.parametrize("name", ["gptq-desc-act", "gptq-v2", "bnb-nf4-double", "fp8-block"])
def test_two_ranks_that_cut_a_group(written, compare, name):
    compare(*written(name), tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [("qwen2", "bfloat16", 0.2), ("qwen2", "float16", 0.03), ("qwen3_moe", "float16", 0.03)],
)
def test_half_precision_and_biases(written, compare, kind, dtype, tolerance):
    assert compare(*written("awq", kind), tolerance, dtype=dtype) > 1e-4


@pytest.mark.parametrize("name", SPARSE_FORMATS)
def test_experts(written, compare, name):
    compare(*written(name, "qwen3_moe"))


@pytest.mark.parametrize("whole_experts", [False, True])
def test_experts_on_two_ranks(written, compare, whole_experts):
    files = written("gptq-4", "qwen3_moe")
    compare(*files, tensor_parallel_size=2, enable_expert_parallel=whole_experts)


@pytest.mark.parametrize(("name", "kind"), [("ct-w4a16", "olmo2"), ("fp8-block", "qwen3_moe")])
def test_the_fallback(written, compare, name, kind):
    compare(*written(name, kind), model_impl="transformers")


@pytest.mark.parametrize(("name", "bits"), [("awq", 4.4), ("ct-nvfp4", 4.7), ("ct-int8", 8.2)])
def test_weights_stay_packed(written, engine, name, bits):
    def sizes(model):
        layers = {layer for layer, _ in projections(model) if layer.storage}
        stored = [each.target for layer in layers for each in layer.storage.stored_tensors()]
        return sum(t.nbytes for t in stored), sum(layer.weight.numel() for layer in layers)

    with engine(written(name)[0]) as llm:
        size, count = llm.apply_model(sizes)[0]
    assert count > 900_000 and 8 * size / count < bits


def test_a_skipped_matrix_within_a_fused_layer(written, altered, engine, generate):
    skipped = "model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"
    folder, reference = written("fp8-tensor", skip=skipped)
    stored = tensors_of(folder)
    assert stored[f"{Q}.weight_scale"] != stored[f"{Q.replace('q_', 'v_')}.weight_scale"]
    wrapped = altered(folder, ignored_layers=[f"language_model.{name}" for name in skipped])
    with engine(wrapped) as llm:
        assert_matches(reference, generate(llm), tolerance=1e-4)
        assert skipped[1] not in quantized_names(llm)


@pytest.mark.parametrize(
    "pattern", ["mlp", "*.mlp.*", r"re:.*\.mlp\.", "language_model.model.layers.*.mlp"]
)
def test_skip_lists_while_quantizing(source, engine, pattern):
    settings = {"quant_method": "fp8", "ignored_layers": [pattern]}
    with engine(source(), hf_overrides={"quantization_config": settings}) as llm:
        names = quantized_names(llm)
    assert len(names) == 8 and all("self_attn" in name for name in names)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ct-fp8-channel", {"quantization": "fp8"}),
        ("bnb-nf4", {"quantization": "bitsandbytes", "load_format": "bitsandbytes"}),
        ("bnb-fp4", {"hf_overrides": {"quantization_config": {"load_in_4bit": True}}}),
    ],
)
def test_quantizing_at_load_rounds_as_the_library_does(source, written, compare, name, options):
    """A weight that lies halfway between two codes may go to either, and few do."""
    compare(source(), written(name)[1], 0.02, **options)
    with pytest.raises(AssertionError, match="differ by"):
        compare(source(), written(name)[1], 0.02)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(("name", "dora"), [("bnb-nf4-double", False), ("gptq-desc-act", True)])
def test_adapters(written, engine, generate, tmp_path, name, dora):
    folder, plain = written(name)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", use_dora=dora)
    adapted = peft.get_peft_model(reference_model(folder.with_name("decoded")), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path)
    with engine(folder, enable_lora=True) as llm:
        results = generate(llm, lora_request=[LoRARequest("adapter", 1, str(tmp_path)), None])
    assert_matches(adapted, results[:1], tolerance=1e-4)
    assert_matches(plain, results[1:], tolerance=1e-4)


def test_a_grammar_and_a_quantized_draft_model(written, engine):
    folder, reference = written("ct-w8a16")
    draft = {"model": str(written("gptq-8")[0]), "num_speculative_tokens": 3, "adaptive": False}
    common = {"temperature": 0, "max_tokens": 16, "logprobs": 2}
    guided = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[a-f]{6}"), **common)
    with engine(folder, speculative_config=draft) as llm:
        results = llm.generate(["One", "Two"], [guided, SamplingParams(ignore_eos=True, **common)])
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0
    assert re.fullmatch("[a-f]{6}", results[0].outputs[0].text)
    assert_matches(reference, results, tolerance=1e-4)


def test_pooling(written, engine):
    folder, reference = written("ct-nvfp4")
    with engine(folder, runner="pooling") as llm:
        embedding = llm.embed("A text")[0].outputs.embedding
    last = reference.model(torch.tensor([list(b"A text")])).last_hidden_state[0, -1]
    assert list(embedding) == pytest.approx((last / last.norm()).tolist(), abs=1e-4)


def test_deterministic(written, engine, generate):
    with engine(written("gptq-4", "qwen3_moe")[0], deterministic=True, dtype="bfloat16") as llm:
        together = generate(llm)[1].outputs[0].logprobs
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True)
        assert llm.generate([[5, 6]], params)[0].outputs[0].logprobs == together


@pytest.mark.parametrize("name", ["awq", "ct-nvfp4", "fp8-block", "bnb-nf4", "ct-w8a16"])
def test_random_weights(written, engine, generate, name):
    with engine(written(name)[0], load_format="dummy") as llm:
        assert len(quantized_names(llm)) == 14
        assert [result.error for result in generate(llm)] == [None, None]


def test_new_weights_in_a_running_engine(source, written, engine, generate):
    def zero_scales(model):
        model.load_weights({f"{UP}.scales": torch.zeros_like(stored[f"{UP}.scales"])})

    folder, reference = written("gptq-desc-act")
    stored = tensors_of(folder)
    with engine(folder) as llm:
        llm.apply_model(zero_scales)
        with pytest.raises(AssertionError, match="differ by"):
            assert_matches(reference, generate(llm))
        llm.apply_model(lambda model: model.load_weights(stored))
        assert_matches(reference, generate(llm), tolerance=1e-4)
        with pytest.raises(ModelLoadError, match="g_idx settles how the model is laid out"):
            llm.apply_model(lambda m: m.load_weights({f"{Q}.g_idx": stored[f"{Q}.g_idx"].flip(0)}))
        with pytest.raises(ValueError, match="down_proj is quantized, so it has no plain weight"):
            llm.apply_model(lambda model: model.model.layers[0].mlp.down_proj.weight[:2].zero_())
    with engine(source(), quantization="fp8", load_format="dummy") as llm:
        llm.apply_model(lambda model: model.load_weights(tensors_of(source())))
        assert_matches(written("ct-fp8-channel")[1], generate(llm), tolerance=0.02)


class RoundedCache:
    """transformers' model, whose keys and values pass through FP8."""

    device = "cpu"

    def __init__(self, model, dtype, stored):
        self._model, self._dtype, self._stored = model, dtype, stored

    def _round(self, x, layer, kind):
        pattern = rf".*\.{layer}\..*{kind}_scale"
        scale = next((float(t) for n, t in self._stored.items() if re.fullmatch(pattern, n)), 1.0)
        most = torch.finfo(self._dtype).max
        return (x / scale).clamp(-most, most).to(self._dtype).float() * scale

    def __call__(self, ids):
        def update(keys, values, layer, *_, **__):
            return self._round(keys, layer, "k"), self._round(values, layer, "v")

        cache = transformers.DynamicCache()
        cache.update = update
        return self._model(ids, past_key_values=cache)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "option", "dtype"),
    [
        ("ct-fp8-kv", "fp8", torch.float8_e4m3fn),
        ("modelopt-fp8-kv", "fp8_e4m3", torch.float8_e4m3fn),
        ("awq", "fp8_e5m2", torch.float8_e5m2),
    ],
)
def test_an_fp8_cache_applies_the_stored_scales(written, compare, name, option, dtype, device):
    folder, reference = written(name)
    stored = {n: t for n, t in tensors_of(folder).items() if re.search(r"\.[kv]_scale$", n)}
    assert len(stored) == (0 if name == "awq" else 4)
    rounded = RoundedCache(reference, dtype, stored)
    if device == "cuda":  # Half precision moves some keys over to the next FP8 value.
        compare(folder, rounded, 0.4, kv_cache_dtype=option, max_num_batched_tokens=16, **ON_GPU)
        return
    compare(folder, rounded, 0.01, kv_cache_dtype=option)
    with pytest.raises(AssertionError, match="differ by"):
        compare(
            folder,
            RoundedCache(reference, dtype, {}) if stored else reference,
            0.01,
            kv_cache_dtype=option,
        )


def test_an_fp8_cache_holds_twice_the_tokens(source, engine):
    def blocks(option):
        with engine(
            source(), dtype="bfloat16", kv_cache_dtype=option, kv_cache_memory_bytes=2**20
        ) as llm:
            return llm.apply_model(lambda m: m.model.layers[0].self_attn.attention._cache.shape[2])[
                0
            ]

    assert blocks("fp8") - 2 == 2 * (blocks("auto") - 2) > 0  # Two blocks hold no request.


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_in_a_file_of_their_own(written, altered, compare, encoding):
    folder, reference = written("gptq-4")
    config = json.loads((path := (copy := altered(folder)) / "config.json").read_text())
    settings = config.pop("quantization_config")
    del settings["quant_method"]
    path.write_text(json.dumps(config))
    (copy / "quantize_config.json").write_text(json.dumps(settings), encoding)
    compare(copy, reference, quantization="gptq_marlin")


def test_a_bias_that_the_layer_lacks_must_be_zero(written, altered, engine, compare):
    folder, reference = written("gptq-4")
    compare(altered(folder, lambda t: t.update({f"{Q}.bias": torch.zeros(256)})), reference)
    with pytest.raises(ModelLoadError, match=r"q_proj\.bias is not zero"):
        engine(altered(folder, lambda t: t.update({f"{Q}.bias": torch.ones(256)})))


def test_a_model_that_converts_its_matrices_is_refused_by_name(altered, engine, tmp_path_factory):
    def quantize(tensors):
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale"] = torch.ones(())

    name, folder = (
        "transformer.h.0.attn.c_proj",
        tiny_checkpoint(tmp_path_factory.mktemp("gpt2"), "gpt2"),
    )
    with pytest.raises(ModelLoadError, match=f"GPT2LMHeadModel converts {name}.weight"):
        engine(altered(folder, quantize, quant_method="fp8"))


def without(name):
    return lambda tensors: tensors.pop(name)


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})


def with_nan(name):
    return changed(name, lambda t: t.float().index_fill(0, torch.tensor(0), torch.nan).to(t.dtype))


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "message"),
    [
        ("awq", without(f"{Q}.scales"), {}, f"{Q}.scales is missing"),
        ("awq", without(f"{Q}.qweight"), {}, f"Missing: {Q}.weight"),
        ("awq", None, {"version": "gemv"}, "awq with version='gemv' is not supported"),
        ("awq", None, {"group_size": 64}, "does not fit just one of config.json's group sizes"),
        ("awq", None, {"group_size": "128"}, "group size of '128'"),
        ("awq", None, {"quant_method": "hqq"}, "quantized with 'hqq', which is not supported"),
        ("gptq-4", None, {"bits": 3}, "gptq with bits=3 is not supported"),
        ("gptq-4", None, {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-4", with_nan(f"{Q}.scales"), {}, f"{Q}.scales holds or gives a NaN"),
        ("gptq-desc-act", without(f"{Q}.g_idx"), {}, f"{Q}.g_idx is missing"),
        ("gptq-desc-act", changed(f"{Q}.g_idx", lambda t: t + 1), {}, "names groups outside"),
        ("fp8-block", without(f"{Q}.weight_scale_inv"), {}, f"{Q}.weight_scale is missing"),
        ("fp8-block", None, {"weight_block_size": [64, 64]}, "config.json does not imply"),
        ("fp8-block", with_nan(f"{Q}.weight"), {}, f"{Q}.weight holds or gives a NaN"),
        ("ct-w4a16-asym", without(f"{Q}.weight_zero_point"), {}, "weight_zero_point is missing"),
        ("ct-w4a16", None, {"format": "marlin-24"}, "format='marlin-24' is not supported"),
        ("ct-w4a16", None, {"transform_config": {"a": 1}}, "transform_config"),
        ("ct-nvfp4", without(f"{Q}.weight_global_scale"), {}, "weight_global_scale is missing"),
        ("ct-nvfp4", changed(f"{Q}.weight_global_scale", torch.zeros_like), {}, "an infinity"),
        ("bnb-nf4", None, {"load_in_8bit": True}, "load_in_8bit=True is not supported"),
        ("bnb-nf4", changed(f"{Q}.weight.absmax", lambda t: t[1:]), {}, "absmax has shape"),
        ("modelopt-fp8", None, {"quant_algo": "INT4_AWQ"}, "quant_algo='INT4_AWQ'"),
    ],
)
def test_what_cannot_be_read_is_named(written, altered, engine, name, tensors, settings, message):
    with pytest.raises(ModelLoadError, match=re.escape(message)):
        engine(altered(written(name)[0], tensors, **settings))


def test_experts_of_which_only_some_are_quantized(written, engine):
    folder, _ = written("ct-w4a16", "qwen3_moe", ("model.layers.1.mlp.experts.2.down_proj",))
    with pytest.raises(ModelLoadError, match=r"layers\.1\.mlp\.experts.* not quantized alike"):
        engine(folder)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("awq", {"quantization": "gptq"}, "the checkpoint is quantized with 'awq'"),
        ("awq", {"disable_plugins": ["quantization"]}, "no plugin that is in use reads it"),
        (None, {"quantization": "awq"}, "the checkpoint is not quantized"),
        (None, {"load_format": "bitsandbytes"}, "needs quantization='bitsandbytes'"),
        (None, {"kv_cache_dtype": "int4"}, "kv_cache_dtype"),
        (None, {"kv_cache_dtype": "fp8", "disable_plugins": ["quantization"]}, "KV cache"),
    ],
)
def test_options_that_do_not_fit(source, written, engine, name, options, message):
    with pytest.raises((ValueError, ModelLoadError), match=message):
        engine(written(name)[0] if name else source(), **options)
