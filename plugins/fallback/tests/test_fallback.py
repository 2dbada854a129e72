"""Models that the fallback runs, against transformers' own results."""

import logging
import random
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from corellm import LLM, LoRARequest, SamplingParams
from corellm.errors import ModelLoadError
from corellm.layers import Experts
from corellm.testing import assert_matches, byte_tokenizer, metric, reference_model, tiny_checkpoint

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
MODELS = {
    "phi3": {
        "pad_token_id": 258,
        "sliding_window": 24,
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 64,
    },
    "gemma3_text": {
        "sliding_window": 20,  # longer than the trial at load, and shorter than the texts
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 24,
        "final_logit_softcapping": 3.0,
    },
    "olmo2": {},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.1},
    "mixtral": {"num_local_experts": 4},  # its experts are stored apart, and under other names
    "glm4_moe": {  # a router with groups and a bias, and a shared expert
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "n_group": 2,
    },
    "vaultgemma": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 20},
    "minicpm3": {  # latent attention, with values that are larger than its keys
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    },
    "mimo_v2_flash": {  # sinks in its second layer alone, and values smaller than its keys
        "head_dim": 24,
        "v_head_dim": 16,
        "sliding_window": 20,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "n_group": 2,
    },
    "flint": {  # sinks, and a shared expert
        "layer_types": ["full_attention", "sliding_attention"],
        "mlp_only_layers": [0],
        "num_experts": 8,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}
GREEDY = {"temperature": 0, "max_tokens": 10, "logprobs": 2, "ignore_eos": True}
TIGHT = {
    "model_impl": "transformers",
    "device": "cpu",
    "max_model_len": 64,
    "max_num_batched_tokens": 16,
    "block_size": 4,
    "num_gpu_blocks_override": 16,
}
_draw = random.Random(0)
PROMPTS = [[_draw.randrange(256) for _ in range(length)] for length in (1, 17, 26, 9, 40)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    class Folders(dict):
        def __missing__(self, kind):
            if kind not in transformers.CONFIG_MAPPING:
                pytest.skip(f"needs a transformers that has {kind}")
            self[kind] = tiny_checkpoint(tmp_path_factory.mktemp(kind), kind, **MODELS[kind])
            return self[kind]

    return Folders()


def eager_reference(folder):
    """transformers' default attention ignores soft caps."""
    reference = reference_model(folder)
    reference.set_attn_implementation("eager")
    return reference


def make_adapter(folder, into, targets):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets)
        adapted = peft.get_peft_model(reference_model(folder), config).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(into, save_embedding_layers=False)
    return LoRARequest("adapter", 1, into), adapted


@pytest.mark.parametrize("kind", MODELS)
def test_matches_when_batched_chunked_cached_and_preempted(folders, kind):
    with LLM(folders[kind], **TIGHT) as llm:
        results = llm.generate(PROMPTS, SamplingParams(prompt_logprobs=2, **GREEDY))
        assert metric(llm, "num_preemptions") > 0
        results += llm.generate([PROMPTS[-1]], SamplingParams(**GREEDY))
    assert results[-1].num_cached_tokens > 0
    assert_matches(eager_reference(folders[kind]), results, tolerance=1e-4, greedy_among=258)


def as_if_of_length(reference, length):
    """Pad every text on the right, so that transformers takes the frequencies for `length`."""
    forward = reference.forward

    def padded(ids):
        output = forward(torch.nn.functional.pad(ids, (0, length - ids.shape[1])))
        output.logits = output.logits[:, : ids.shape[1]]
        return output

    reference.forward = padded
    return reference


@pytest.mark.parametrize("length", [None, 64])
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (
            "phi3",  # As in Phi-4-mini, only a part of each head turns.
            {
                "pad_token_id": 258,
                "rope_parameters": LONGROPE | {"short_factor": [1.5] * 6, "long_factor": [4.0] * 6},
                "partial_rotary_factor": 0.75,
                "original_max_position_embeddings": 40,
            },
        ),
        ("olmo2", {"rope_parameters": DYNAMIC, "max_position_embeddings": 40}),
    ],
)
def test_rotary_frequencies_are_those_for_max_model_len(tmp_path, kind, config, length):
    folder, params = tiny_checkpoint(tmp_path, kind, **config), SamplingParams(**GREEDY)
    with LLM(folder, **TIGHT | {"max_model_len": length}) as llm:
        results = llm.generate(PROMPTS[:3], params)
        if length:  # This text passes the unscaled length while its first keys are in the cache.
            results += llm.generate([PROMPTS[-1][:35]], params)
        else:
            with pytest.raises(ValueError, match="40"):
                llm.generate([PROMPTS[-1] + [0]], params)
    reference = reference_model(folder)
    if length:
        with pytest.raises(AssertionError, match="differ"):
            assert_matches(reference, results[:3], tolerance=1e-2)
        reference = as_if_of_length(reference, length)
    assert_matches(reference, results, tolerance=1e-4, greedy_among=258)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "targets", "ranks"),
    [
        ("phi3", "all-linear", 1),
        ("gemma3_text", ["embed_tokens", "lm_head", "k_proj", "o_proj", "up_proj"], 2),
        # Its attention is gathered, and its MLP and its shared expert are split.
        ("flint", r".*(self_attn|0\.mlp|shared_expert)\.\w+_proj", 2),
    ],
)
def test_lora_and_tensor_parallelism(folders, tmp_path, kind, targets, ranks):
    request, adapted = make_adapter(folders[kind], tmp_path, targets)
    with LLM(folders[kind], enable_lora=True, tensor_parallel_size=ranks, **TIGHT) as llm:
        requests = [request, None, request, None]
        results = llm.generate(PROMPTS[1:], SamplingParams(**GREEDY), lora_request=requests)
    assert_matches(adapted, results[::2], tolerance=1e-4, greedy_among=258)
    assert_matches(reference_model(folders[kind]), results[1::2], tolerance=1e-4, greedy_among=258)


def test_half_precision(folders):
    with LLM(folders["gemma3_text"], dtype="bfloat16", **TIGHT) as llm:
        results = llm.generate(PROMPTS[:3], SamplingParams(**GREEDY))
    assert assert_matches(reference_model(folders["gemma3_text"]), results, tolerance=0.2) > 1e-4


def test_embeds_and_classifies(folders, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    classifier = kind.from_pretrained(folders["phi3"], num_labels=3)
    classifier.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    text = "A text of more than one chunk."
    ids = torch.tensor([list(text.encode())])
    options = TIGHT | {"model_impl": "auto"}  # No native plugin takes Phi-3.
    with LLM(folders["phi3"], runner="pooling", **options) as llm:
        embedding = llm.embed(text)[0].outputs.embedding
    with LLM(tmp_path, **options) as llm:
        probabilities = llm.classify(text)[0].outputs.probs
    last = classifier.model(ids).last_hidden_state[0, -1]
    assert list(embedding) == pytest.approx((last / last.norm()).tolist(), abs=1e-4)
    expected = classifier(ids).logits[0].softmax(dim=0).tolist()
    assert list(probabilities) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("model_impl", "falls_back"), [("auto", False), ("transformers", True)])
def test_a_native_plugin_wins_and_the_fallback_is_logged(
    tiny, tiny_reference, caplog, model_impl, falls_back
):
    options = TIGHT | {"model_impl": model_impl}
    with caplog.at_level(logging.INFO, "corellm"), LLM(tiny, **options) as llm:
        results = llm.generate(PROMPTS[:2], SamplingParams(**GREEDY))
    assert ("Running transformers' own Qwen3ForCausalLM" in caplog.text) == falls_back
    assert_matches(tiny_reference, results, tolerance=1e-4)


def test_it_can_be_turned_off(folders):
    with pytest.raises(ModelLoadError, match="No plugin provides the architecture Olmo2"):
        LLM(folders["olmo2"], **TIGHT | {"model_impl": "corellm"})


def test_loading_the_plugin_is_light():
    code = "import sys, corellm_fallback; print({'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


ON_A_GPU = TIGHT | {"device": "cuda", "dtype": "float32", "block_size": 16}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["phi3", "gemma3_text", "olmo2"])
def test_under_cuda_graphs(folders, tmp_path, kind):
    request, adapted = make_adapter(folders[kind], tmp_path, "all-linear")
    with LLM(folders[kind], enable_lora=True, **ON_A_GPU) as llm:
        plain = llm.generate(PROMPTS, SamplingParams(**GREEDY))
        changed = llm.generate(PROMPTS, SamplingParams(**GREEDY), lora_request=request)
    assert_matches(reference_model(folders[kind]), plain, tolerance=5e-3)
    assert_matches(adapted, changed, tolerance=5e-3)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("mixtral", 1),
        ("glm4_moe", 1),
        ("mimo_v2_flash", 2),  # Each rank also takes its own heads' sinks.
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_experts_use_corellms_layer(folders, kind, ranks, device):
    split = {"tensor_parallel_size": ranks, "enable_expert_parallel": ranks > 1}
    options = ON_A_GPU if device == "cuda" else TIGHT | split
    with LLM(folders[kind], **options) as llm:
        results = llm.generate(PROMPTS, SamplingParams(**GREEDY))
        assert all(llm.apply_model(lambda m: any(isinstance(e, Experts) for e in m.modules())))
    assert_matches(reference_model(folders[kind]), results, tolerance=5e-3)
