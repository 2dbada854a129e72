"""Qwen's hybrids against transformers, on the paths where a recurrent state can go wrong."""

import argparse
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

from corellm import LLM, EngineArgs, SamplingParams, StructuredOutputsParams
from corellm.errors import InsufficientMemoryError, ModelLoadError
from corellm.testing import assert_matches, check_plugin, metric, reference_model, tiny_checkpoint

SHAPE = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 80,
    "max_position_embeddings": 1024,
}
GREEDY = {"temperature": 0, "logprobs": 2, "ignore_eos": True}
GPU = {"device": "cuda", "gpu_memory_utilization": 0.05}
MODES = pytest.mark.parametrize(
    "mode",
    [{}, {"async_scheduling": True}, pytest.param(GPU, marks=pytest.mark.gpu)],
    ids=["cpu", "overlap", "graphs"],
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", **SHAPE)


@pytest.fixture(scope="module")
def reference(folder):
    return reference_model(folder)


def engine(folder, **options):
    return LLM(folder, **{"device": "cpu", "dtype": "float32"} | options)


def tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_check(device):
    """Qwen3-Next has every kind of block, and the other two differ in how they are stored."""
    check_plugin("qwen3_5", architectures=["Qwen3NextForCausalLM"], device=device)
    others = ["Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"]
    checks = None if device == "cuda" else ["logits", "quantization", "lora"]
    check_plugin("qwen3_5", architectures=others, checks=checks, device=device)


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_with_prefix_hits_and_drafts(folder, reference, split):
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    with engine(folder, **{split: 2}, speculative_config=ngram) as llm:
        results = llm.generate([tokens(5, 0) * 8] * 2, SamplingParams(max_tokens=40, **GREEDY))
    assert_matches(reference, results, greedy_among=258)
    assert [result.num_cached_tokens for result in results] == [0, 32]


@MODES
def test_a_shared_prefix_hits_and_gives_the_cold_result(folder, reference, mode):
    prompts = [tokens(600, 0) + tokens(40, seed) for seed in (1, 2, 3, 4)]
    with engine(folder, **mode) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=3, **GREEDY))
        llm.reset_prefix_cache()
        results += llm.generate(prompts[:1], SamplingParams(max_tokens=3, **GREEDY))
    assert_matches(reference, results, greedy_among=258)
    # The first leaves a snapshot at an interval, and the second where it parts from the first.
    assert [result.num_cached_tokens for result in results] == [0, 512, 592, 592, 0]


@pytest.mark.parametrize("shared", [32, 560])
def test_requests_wait_for_one_another_only_if_a_snapshot_will_come_of_it(folder, shared):
    steps = []
    with engine(folder) as llm:
        llm.apply_model(lambda model: model.register_forward_hook(lambda *_: steps.append(1)))
        prompts = [tokens(shared, 0) + tokens(40, seed) for seed in range(1, 25)]
        llm.generate(prompts, SamplingParams(max_tokens=2))
    assert len(steps) < 10


@pytest.mark.parametrize("length", [47, 48, 50])
def test_the_next_turn_hits_although_the_template_drops_the_last_tokens(folder, reference, length):
    first = tokens(length, 0)
    with engine(folder) as llm:
        turns = [first, first[:-4] + tokens(30, 1)]
        results = [llm.generate([turn], SamplingParams(**GREEDY))[0] for turn in turns]
    assert_matches(reference, results, greedy_among=258)
    assert results[1].num_cached_tokens == 32


def test_the_next_turn_hits_although_the_pool_turned_over_during_the_reply(folder, reference):
    first, others = tokens(200, 0), [tokens(60, seed) for seed in range(1, 31)]
    params = [SamplingParams(max_tokens=n, **GREEDY) for n in [100] + [1] * len(others)]
    with engine(folder, kv_cache_memory_bytes=2**21, max_num_seqs=2) as llm:
        reply = llm.generate([first, *others], params)[0].outputs[0].token_ids
        results = llm.generate([first + reply, others[0]], SamplingParams(**GREEDY))
    assert_matches(reference, results, greedy_among=258)
    assert [result.num_cached_tokens for result in results] == [192, 0]


def test_the_next_turn_hits_although_its_first_blocks_were_cached_long_ago(folder):
    system, params = tokens(32, 0), SamplingParams(max_tokens=1)
    others, first = [tokens(60, seed) for seed in range(2, 30)], system + tokens(200, 30)
    with engine(folder, num_gpu_blocks_override=17 * 29, max_num_seqs=1) as llm:
        assert metric(llm, "kv_cache_blocks_per_state") == 29
        llm.generate([system + tokens(40, 1), *others[:16], first, *others[-8:]], params)
        assert llm.generate([first + tokens(9, 31)], params)[0].num_cached_tokens == 224


@MODES
def test_drafts_forced_tokens_and_preemption_together(folder, reference, mode):
    prompts = [tokens(length, length) for length in (4, 3, 30, 1, 4, 17)]
    params = [SamplingParams(max_tokens=40, allowed_token_ids=[7, 8], **GREEDY) for _ in prompts]
    forced = StructuredOutputsParams(regex="([a-z]{2}-abcdefghi){3}")
    params[0] = params[2] = SamplingParams(structured_outputs=forced, logprobs=1, max_tokens=40)
    with engine(folder, block_size=4) as llm:
        blocks = 3 * int(metric(llm, "kv_cache_blocks_per_state")) + 16
    tight = {"block_size": 4, "num_gpu_blocks_override": blocks, "max_num_batched_tokens": 24}
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    with engine(folder, speculative_config=speculation, **tight | mode) as llm:
        assert_matches(reference, llm.generate(prompts, params))
        for name in (
            "num_preemptions",
            "foreseen_tokens_accepted",
            "spec_decode_num_accepted_tokens",
        ):
            assert metric(llm, name) > 0
        assert metric(llm, "kv_cache_usage_perc") == 0


def test_memory_moves_between_states_and_kv(folder, reference):
    """The pool holds four states, or one with a long request's KV, whatever `max_num_seqs` is."""
    with engine(folder, max_model_len=1024, max_num_seqs=1000, kv_cache_memory_bytes=2**19) as llm:
        state, blocks = (metric(llm, f"kv_cache_blocks{end}") for end in ("_per_state", ""))
        assert blocks // state == 4 and blocks - 3 * state < 1000 // 16
        short = [tokens(20, seed) for seed in range(6)]
        for prompts in short, [tokens(1000, 9)], short:
            results = llm.generate(prompts, SamplingParams(max_tokens=3, **GREEDY))
            assert_matches(reference, results, greedy_among=258)


@pytest.mark.parametrize(
    ("dtype", "state", "tolerance"), [("bfloat16", None, 0.5), ("float32", "bfloat16", 0.1)]
)
def test_narrow_types(folder, reference, dtype, state, tolerance):
    with engine(folder, dtype=dtype, hf_overrides={"mamba_ssm_dtype": state}) as llm:
        results = llm.generate([tokens(30, 0)], SamplingParams(**GREEDY))
        [found] = llm.apply_model(lambda m: m.model.layers[0].linear_attn.rule._state.rows.dtype)
    assert found == getattr(torch, state or "float32")
    assert_matches(reference, results, tolerance=tolerance)


@pytest.mark.parametrize(("asked", "state"), [("auto", torch.bfloat16), ("float16", torch.float16)])
def test_vllms_options_for_states(folder, asked, state):
    flags = f"--mamba-ssm-cache-dtype {asked} --mamba-cache-mode align --mamba-cache-dtype auto"
    given = EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(flags.split())
    options = EngineArgs.from_cli_args(given).plugin_options
    with engine(folder, hf_overrides={"mamba_ssm_dtype": "bfloat16"}, **options) as llm:
        [found] = llm.apply_model(lambda m: m.model.layers[0].linear_attn.rule._state.rows.dtype)
    assert found == state


def test_a_checkpoint_with_draft_layers_and_new_weights(folder, reference, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    stored = {
        name.replace("model.", "model.language_model."): torch.zeros_like(tensor)
        for name, tensor in reference.state_dict().items()
    }
    save_file(stored | {"mtp.fc.weight": torch.ones(2, 2)}, copy / "model.safetensors")
    prompts, params = [tokens(40, 0)], SamplingParams(**GREEDY)
    with engine(copy) as llm:
        llm.generate(prompts, params)
        llm.apply_model(lambda model: model.load_weights(reference.state_dict()))
        assert_matches(reference, llm.generate(prompts, params), greedy_among=258)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_gpu_blocks_override": 5}, InsufficientMemoryError, r"states alone take \d+ blocks"),
        ({"hf_overrides": {"linear_num_value_heads": 3}}, ModelLoadError, "cannot share 2 key"),
        ({"hf_overrides": {"mamba_ssm_dtype": "int8"}}, ModelLoadError, "mamba_ssm_dtype is"),
        ({"mamba_cache_dtype": "float16"}, ValueError, "inputs that a convolution keeps"),
    ],
)
def test_what_cannot_run_is_named(folder, options, error, message):
    with pytest.raises(error, match=message):
        engine(folder, **options)


def test_a_hybrid_takes_a_draft_model_but_cannot_be_one(folder, reference, tmp_path):
    draft = tiny_checkpoint(tmp_path, max_position_embeddings=1024, hidden_size=8, head_dim=2)
    with engine(
        folder, speculative_config={"model": str(draft), "num_speculative_tokens": 2}
    ) as llm:
        results = llm.generate([tokens(40, 0)], SamplingParams(max_tokens=40, **GREEDY))
        assert metric(llm, "spec_decode_num_drafts") > 0
    assert_matches(reference, results, greedy_among=258)
    with pytest.raises(ValueError, match="cannot draft"):
        engine(folder, speculative_config={"model": str(folder), "num_speculative_tokens": 2})
