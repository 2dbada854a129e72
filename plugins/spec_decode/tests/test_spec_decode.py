import json
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from corellm import LLM, SamplingParams
from corellm.cli import main
from corellm.testing import (
    ScriptedModel,
    byte_tokenizer,
    metric,
    scripted_checkpoint,
    tiny_checkpoint,
)
from corellm_spec_decode._config import Config
from corellm_spec_decode._ngram import look_up
from corellm_spec_decode._pacing import PacedProposer

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
DRAFTED, ACCEPTED = "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens"


def engine(model, config, **options):
    return LLM(model, device="cpu", speculative_config=config, **options)


def outputs(llm, prompts, params):
    results = llm.generate(prompts, params, use_tqdm=False)
    return [(o.token_ids, o.text, o.finish_reason) for r in results for o in r.outputs]


def test_lookup_equals_a_plain_search():
    def search(text, shortest, longest, count):
        for size in range(min(longest, len(text) - 1), shortest - 1, -1):
            for start in range(len(text) - size - 1, -1, -1):
                if text[start : start + size] == text[-size:]:
                    return (text[start + size :] * count)[:count]
        return [-1] * count

    draw = random.Random(0)
    for _ in range(100):
        width, shortest = draw.randint(1, 24), draw.randint(1, 3)
        sizes = shortest, shortest + draw.randint(0, 3), draw.randint(1, 6)
        rows = [[draw.randrange(3) for _ in range(width)] for _ in range(5)]
        lengths = [draw.randint(1, width) for _ in rows]
        found = look_up(torch.tensor(rows), torch.tensor(lengths), *sizes).tolist()
        assert found == [search(row[:n], *sizes) for row, n in zip(rows, lengths, strict=True)]


@pytest.fixture(scope="module")
def sibling(tmp_path_factory):
    """The tiny model with its weights disturbed, and another number of padding rows."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("sibling"))
    weights, noise = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    weights = {
        k: v[:260] + 0.01 * torch.randn(v[:260].shape, generator=noise) for k, v in weights.items()
    }
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 260}))
    return folder


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_output_is_the_targets_own_with_every_option(tiny, sibling, method, overlap):
    config = NGRAM | {"prompt_lookup_min": 1}
    if method == "draft_model":
        config = {"model": sibling, "num_speculative_tokens": 3}
    options = [
        {"temperature": 0},
        {"temperature": 1.3, "n": 2},
        {"frequency_penalty": 0.4, "presence_penalty": -0.5, "repetition_penalty": 1.1},
        {"min_p": 0.1, "top_k": 3, "top_p": 0.9},
        {"logit_bias": {97: 4}, "bad_words": ["aaa"], "stop": "cab", "min_tokens": 9},
    ]
    common = {"seed": 2, "max_tokens": 40, "allowed_token_ids": list(b"abcd")}
    params = [SamplingParams(**common | o) for o in options] + [
        SamplingParams(seed=1, max_tokens=40)
    ]
    prompts = ["abcd" * (i + 1) for i in range(len(params))]
    tight = {"block_size": 4, "num_gpu_blocks_override": 40, "max_num_batched_tokens": 20}
    with engine(tiny, None) as plain:
        expected = outputs(plain, prompts, params)
    with engine(tiny, config | {"adaptive": False}, async_scheduling=overlap, **tight) as llm:
        assert outputs(llm, prompts, params) == expected
        assert 10 < metric(llm, ACCEPTED) < metric(llm, DRAFTED)
        assert metric(llm, "num_preemptions") > 0
        (by_place,) = (m.values for m in llm.get_metrics() if m.name.endswith("_per_pos"))
        assert by_place == sorted(by_place, reverse=True)
        assert (len(by_place), sum(by_place)) == (
            config["num_speculative_tokens"],
            metric(llm, ACCEPTED),
        )


@pytest.mark.parametrize("overlap", [False, True])
def test_gaps_in_the_draft_models_kv_are_refilled(tiny, overlap):
    """The model drafts for itself, so a single rejection would mean wrong or missing KV."""
    config = {"model": tiny, "num_speculative_tokens": 3, "adaptive": False}
    config["disable_by_batch_size"] = 2  # off while the short requests run
    tight = {"block_size": 4, "num_gpu_blocks_override": 26, "max_num_batched_tokens": 16}
    params = [SamplingParams(seed=n, max_tokens=n, ignore_eos=True) for n in (60, 50, 12, 9, 30)]
    with engine(tiny, config, async_scheduling=overlap, **tight) as llm:
        llm.generate(["A shared beginning, " + end for end in "abcde"], params)
        assert metric(llm, ACCEPTED) == metric(llm, DRAFTED) > 20
        assert metric(llm, "prefix_cache_hits") > 0
        assert metric(llm, "num_preemptions") > 0


@pytest.fixture
def reciting(tmp_path):
    model = ScriptedModel()
    config = NGRAM | {"prompt_lookup_min": 1}
    with engine(scripted_checkpoint(tmp_path), config, plugins=[model]) as llm:

        def recite(text, copies=1):
            before = metric(llm, DRAFTED), metric(llm, ACCEPTED)
            model.say(text, after=1)
            results = llm.generate([[0]] * copies, SamplingParams(max_tokens=len(text)))
            assert results[0]["token_ids"] == list(text)
            return metric(llm, DRAFTED) - before[0], metric(llm, ACCEPTED) - before[1]

        yield recite


def test_drafting_stops_when_useless_and_comes_back(reciting):
    noise = random.Random(0).choices(range(97, 123), k=400)
    drafted, _ = reciting(noise)
    assert drafted < 40
    _, accepted = reciting(b"abcdefg" * 60)
    assert accepted > 240


def test_a_useless_draft_model_is_tried_again_only_where_that_is_cheap(tmp_path):
    target = scripted_checkpoint(tmp_path / "target", hidden_size=64, num_hidden_layers=8)
    config = {"model": scripted_checkpoint(tmp_path / "draft", hidden_size=64)}
    model = ScriptedModel(lambda token, position: {97: 30.0})
    unforeseen = SamplingParams(max_tokens=100, logit_bias={98: 100})
    with engine(target, config | {"num_speculative_tokens": 4}, plugins=[model]) as llm:
        llm.generate([[0]], unforeseen)
        drafted = metric(llm, DRAFTED)
        llm.generate([[0] * 1500], unforeseen)
        assert (metric(llm, DRAFTED), metric(llm, ACCEPTED)) == (drafted, 0)
        llm.generate([[0]], SamplingParams(max_tokens=400))
        assert metric(llm, ACCEPTED) > 150


def test_the_pacing_outlasts_any_number_of_trials_that_are_never_verified():
    """Requests for a single token end before that, as on a server that only classifies."""
    limits = SimpleNamespace(device=torch.device("cpu"), max_num_batched_tokens=64)
    pacing, trials = PacedProposer(SimpleNamespace(engine=limits), Config("ngram", 3)), 0
    while trials < 1200:
        if pacing.plan([None]):
            pacing.note_asked(1)
            trials += pacing.probing
    for _ in range(1000):
        if count := pacing.plan([None]):
            pacing.note_asked(1)
            pacing.observe(None, count, count)
    assert count == 3


def test_drafting_stops_when_the_batch_fills_the_device(reciting):
    assert reciting(b"ab" * 10, copies=1)[1] > 10
    assert reciting(b"ab" * 5, copies=64)[0] == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_are_clipped_at_both_limits(tmp_path, overlap):
    model = ScriptedModel(lambda token, position: {97: 50})
    options = {"plugins": [model], "max_model_len": 16, "async_scheduling": overlap}
    with engine(scripted_checkpoint(tmp_path), NGRAM | {"adaptive": False}, **options) as llm:
        for length in range(3, 16):
            (output,) = llm.generate("a" * length, SamplingParams(max_tokens=8))[0].outputs
            assert (output.text, output.finish_reason) == ("a" * min(8, 16 - length), "length")
        assert metric(llm, ACCEPTED) == metric(llm, DRAFTED) > 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "speculative_config must be a dict"),
        ({"method": "medusa", "num_speculative_tokens": 1}, "'medusa' is unknown"),
        ({"method": "ngram"}, "num_speculative_tokens is required"),
        ({"num_speculative_tokens": 2}, 'give a draft "model"'),
        (NGRAM | {"num_speculative_tokens": 0}, "from 1 to 32, got 0"),
        (NGRAM | {"num_speculative_tokens": 2.5}, "from 1 to 32, got 2.5"),
        (NGRAM | {"prompt_lookup_min": 5, "prompt_lookup_max": 3}, r"\(5\) is over"),
        (NGRAM | {"prompt_lookup": 3}, "Did you mean 'prompt_lookup_m"),
        (NGRAM | {"model": "some/model"}, "model belongs to the method 'draft_model'"),
        ({"model": "/absent", "num_speculative_tokens": 1}, "does not exist"),
    ],
)
def test_a_bad_config_is_refused_at_start_up(tiny, config, message):
    with pytest.raises(ValueError, match=message):
        engine(tiny, config)


def test_a_draft_model_must_fit_the_target(tiny, tmp_path):
    config = {"model": tmp_path, "num_speculative_tokens": 2}
    tiny_checkpoint(tmp_path, "llama", max_position_embeddings=64)
    with pytest.raises(ValueError, match="supports 64 positions, and max_model_len is 512"):
        engine(tiny, config)
    with engine(tiny, config, max_model_len=64) as llm:
        assert llm.generate("Any architecture will do")[0].finished
    byte_tokenizer(["extra"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="another vocabulary.* 259 tokens against 258"):
        engine(tiny, config, max_model_len=64)


def test_the_config_as_a_flag(tiny, capsys):
    command = ["generate", str(tiny), "abab", "--device", "cpu", "--seed", "0", "--max-tokens", "9"]
    for flags in ([], ["--speculative-config", json.dumps(NGRAM)]):
        assert main(command + flags) == 0
    printed = capsys.readouterr().out
    assert printed[: len(printed) // 2] * 2 == printed
    assert main([*command, "--speculative-config", '{"method": "eagle"}']) == 1


def test_the_documented_third_party_proposer(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "custom_proposer.py"))
    model = ScriptedModel(lambda token, position: {97: 50})
    plugins = [model, example["RepeatPlugin"]]
    with LLM(scripted_checkpoint(tmp_path), device="cpu", plugins=plugins, repeat_drafts=3) as llm:
        assert llm.generate("b", SamplingParams(max_tokens=9))[0]["text"] == "a" * 9
        assert metric(llm, ACCEPTED) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_no_step_waits_for_the_gpu(tiny, method):
    """The loop's one wait is on the event of the step before, which this mode lets pass."""
    config = NGRAM if method == "ngram" else {"model": tiny, "num_speculative_tokens": 4}
    options = {"dtype": "float32", "gpu_memory_utilization": 0.05, "max_num_batched_tokens": 64}
    params = SamplingParams(
        seed=0,
        max_tokens=50,
        logprobs=1,
        prompt_logprobs=1,
        top_k=3,
        min_tokens=5,
        logit_bias={97: 1},
        allowed_token_ids=list(b"abc"),
        frequency_penalty=0.1,
    )
    prompts = ["abc" * 40, "cab"]
    with LLM(tiny, speculative_config=config | {"adaptive": False}, **options) as llm:
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = outputs(llm, prompts, params)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert metric(llm, DRAFTED) > 0
    with engine(tiny, None) as plain:
        assert found == outputs(plain, prompts, params)
