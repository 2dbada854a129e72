"""The engine on a GPU: Triton kernels, CUDA graphs and the overlapped loop."""

import asyncio
import gc
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from corellm import LLM, AsyncLLM, EngineArgs, SamplingParams
from corellm.errors import InsufficientMemoryError, ModelLoadError
from corellm.layers.parallel import Group, connect
from corellm.testing import assert_matches, byte_tokenizer, metric, reference_model, tiny_checkpoint

pytestmark = pytest.mark.gpu
SMALL = {"dtype": "float32", "gpu_memory_utilization": 0.05, "max_num_batched_tokens": 64}


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """Qwen3-0.6B's shape, with random weights."""
    folder = tmp_path_factory.mktemp("full")
    byte_tokenizer().save_pretrained(folder / "tokenizer")
    script = Path(__file__).parents[1] / "benchmarks" / "make_models.py"
    arguments = ["--tokenizer", folder / "tokenizer", "--out", folder, "qwen3-0.6b"]
    subprocess.run([sys.executable, script, *arguments], check=True)
    return folder / "qwen3-0.6b"


def mixed_params(count, longest):
    draw = random.Random(0)
    options = [
        {"temperature": 0},
        {"top_p": 0.8, "top_k": 40, "min_p": 0.01},
        {"n": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
        {"logit_bias": {65: 3.0}, "bad_words": ["AA"], "min_tokens": 3, "prompt_logprobs": 2},
        {"allowed_token_ids": range(60, 90), "stop": "AB"},
    ]
    return [
        SamplingParams(seed=i, logprobs=3, max_tokens=draw.randint(3, longest), **options[i % 5])
        for i in range(count)
    ]


def tokens_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@pytest.mark.parametrize("eager", [False, True])
def test_float32_gives_the_cpus_tokens(tiny, tiny_reference, cpu_llm, random_prompts, eager):
    prompts, params = random_prompts(*range(1, 120, 4)), mixed_params(30, 60)
    with LLM(tiny, enforce_eager=eager, num_gpu_blocks_override=24, **SMALL) as llm:
        results = llm.generate(prompts, params)
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "kv_cache_usage_perc") == 0
    assert_matches(tiny_reference, results)
    assert tokens_of(results) == tokens_of(cpu_llm().generate(prompts, params))


def test_bfloat16_logprobs_under_a_mixed_load_with_preemption(full_size, random_prompts):
    prefix, *prompts = random_prompts(1024, *range(5, 900, 37), *[20] * 15, vocab=10000)
    prompts[25:] = [prefix + prompt for prompt in prompts[25:]]
    params = mixed_params(25, 200) + [SamplingParams(logprobs=3, max_tokens=60, seed=0)] * 15
    options = {"num_gpu_blocks_override": 300, "max_num_batched_tokens": 512, "max_num_seqs": 64}
    with LLM(full_size, max_model_len=2048, gpu_memory_utilization=0.1, **options) as llm:
        results = llm.generate(prompts, params)
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "prefix_cache_hits") >= 10 * 1024
    reference = reference_model(full_size, "cuda")
    ours = assert_matches(reference, results, tolerance=0.15)

    # The yardstick: how far transformers in bfloat16 is from itself in float32.
    ids = torch.tensor([prompts[-1]], device="cuda")
    with torch.no_grad():
        exact = reference(ids).logits.log_softmax(-1)
        rough = reference.bfloat16()(ids).logits.float().log_softmax(-1)
    theirs = (exact - rough).gather(2, exact.topk(4).indices).abs().max().item()
    print(f"largest logprob error: corellm {ours:.4f}, transformers in bfloat16 {theirs:.4f}")
    assert ours < 2 * theirs


def test_deterministic_results_are_equal_to_the_last_bit(full_size, random_prompts):
    prefix, *prompts = random_prompts(1024, 1, 130, 700, 3000, *[20] * 150, vocab=10000)
    prompts[4:] = [prefix + prompt for prompt in prompts[4:]]
    params = SamplingParams(max_tokens=30, logprobs=0, seed=3, top_p=0.9, ignore_eos=True)
    options = {"max_model_len": 4096, "gpu_memory_utilization": 0.15}
    with LLM(full_size, deterministic=True, max_num_batched_tokens=2500, **options) as llm:
        together = llm.generate(prompts, params)
        assert metric(llm, "prefix_cache_hits") > 0
        for prompt, result in list(zip(prompts, together, strict=True))[:6]:
            llm.reset_prefix_cache()
            assert llm.generate(prompt, params)[0].outputs == result.outputs
    assert_matches(reference_model(full_size, "cuda"), together[:6], tolerance=0.15)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_context_of_16000_tokens(tmp_path, random_prompts, head_dim):
    model = tiny_checkpoint(tmp_path, head_dim=head_dim, max_position_embeddings=16384)
    params = SamplingParams(max_tokens=8, logprobs=3, seed=0, ignore_eos=True)
    with LLM(model, dtype="float16", gpu_memory_utilization=0.1, max_num_seqs=4) as llm:
        results = llm.generate(random_prompts(16000, 9), params)
    assert_matches(reference_model(model, "cuda"), results, tolerance=0.05)


def test_sampling_in_a_graph_gives_the_cpus_tokens(tiny, tiny_reference, cpu_llm, random_prompts):
    prompts = random_prompts(*range(1, 41))
    options = [{"top_k": 7}, {"min_p": 0.2}, {"logprobs": 4}, {"logprobs": 0}, {}]
    options += [{"repetition_penalty": 1.4, "frequency_penalty": 0.3}, {"presence_penalty": 1}]
    params = [
        SamplingParams(
            seed=i, max_tokens=3 + i, temperature=i % 3 / 2, top_p=1 - i % 4 / 5, **options[i % 7]
        )
        for i in range(40)
    ]
    with LLM(tiny, max_num_seqs=20, **SMALL) as llm:
        results = llm.generate(prompts, params)
    assert tokens_of(results) == tokens_of(cpu_llm().generate(prompts, params))
    assert_matches(tiny_reference, results[2::7] + results[3::7])


def test_peak_memory_stays_inside_the_budget(full_size, random_prompts):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    heavy = {"logprobs": 20, "top_k": 5000, "repetition_penalty": 1.1, "max_tokens": 4}
    with LLM(full_size, gpu_memory_utilization=0.2, max_model_len=16384) as llm:
        (long,) = llm.generate(random_prompts(16000), SamplingParams(prompt_logprobs=5, **heavy))
        for count in (100, 300, 600):
            llm.generate(random_prompts(*[9] * count, seed=count), SamplingParams(**heavy))
    peak = torch.cuda.max_memory_reserved() - before
    print(f"peak in torch: {peak / 2**30:.2f} GiB of {0.2 * total / 2**30:.2f} GiB allowed")
    assert len(long.prompt_logprobs) == 16000
    assert 0.1 * total < peak < 0.2 * total - 2**30  # the rest is for the CUDA context


def test_memory_comes_back(tiny, edited):
    levels, threads = [], set(threading.enumerate())
    for cycle in range(5):
        llm = LLM(tiny, **SMALL)
        llm.generate("Hello", use_tqdm=False)
        if cycle % 2:
            llm.close()
        del llm
        with pytest.raises(ModelLoadError):
            LLM(edited(intermediate_size=2**16), **SMALL)
        levels.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert levels[1:] == [levels[0]] * 4
    assert set(threading.enumerate()) <= threads


def test_two_engines_share_a_gpu(tiny):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    first, second = LLM(tiny, **SMALL), AsyncLLM(EngineArgs(tiny, **SMALL))

    async def ask():
        return [output async for output in second.generate("Hello", params)][-1]["token_ids"]

    expected = first.generate("Hello", params)[0]["token_ids"]
    assert asyncio.run(ask()) == expected
    first.close()
    scribble = torch.full([2**28], torch.nan, device="cuda")  # over what the first gave back
    assert asyncio.run(ask()) == expected
    assert scribble.isnan().all()
    second.shutdown()


def test_too_small_a_budget_is_refused_with_the_numbers(full_size):
    share = round(1.6 * 2**30 / torch.cuda.mem_get_info()[1], 3)
    with pytest.raises(InsufficientMemoryError, match=rf"weights need 1\.1\d GiB.*={share} allows"):
        LLM(full_size, gpu_memory_utilization=share)


def test_graphs_captured_between_steps_equal_those_from_the_start(full_size, random_prompts):
    """Ever larger steps are the worst order for the memory that graphs share."""
    options = {"max_model_len": 4096, "kv_cache_memory_bytes": 2**30, "max_num_seqs": 64}
    params = SamplingParams(max_tokens=3, logprobs=2, seed=0, ignore_eos=True)
    batches = [random_prompts(*[n] * n, seed=n, vocab=10000) for n in range(1, 65, 3)]
    outputs, memory = [], []
    for at_start in False, True:
        with LLM(full_size, capture_at_start=at_start, **options) as llm:
            before = torch.cuda.memory_reserved()
            results = [llm.generate(batch, params, use_tqdm=False) for batch in batches]
            memory.append(torch.cuda.memory_reserved() - before)
        outputs.append([result.outputs for each in results for result in each])
    assert outputs[0] == outputs[1]
    assert memory[0] < memory[1] + 2**27


def test_a_capture_that_is_interrupted_leaves_no_graph(tiny, cpu_llm):
    params = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)

    def interrupt_once(model):
        def hook(*_):
            if torch.cuda.is_current_stream_capturing():
                handle.remove()
                raise KeyboardInterrupt

        handle = model.model.layers[1].register_forward_pre_hook(hook)

    with LLM(tiny, **SMALL) as llm:
        llm.apply_model(interrupt_once)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("Hello", params)
        assert tokens_of(llm.generate("Hello", params)) == tokens_of(
            cpu_llm().generate("Hello", params)
        )


def test_no_request_waits_for_a_compilation(tiny, random_prompts, monkeypatch):
    import triton

    with LLM(tiny, capture_at_start=True, **SMALL | {"max_num_batched_tokens": 4096}) as llm:
        compiled = []
        hook = lambda **about: compiled.append(about["repr"])  # noqa: E731
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
        for count in (1, 3, 17, 100):
            llm.generate(random_prompts(*range(1, count + 1), seed=count), mixed_params(count, 9))
    assert compiled == []


def test_nccl_collectives_run_inside_a_graph(tmp_path):
    """One GPU allows only a group of one, which still goes through NCCL."""
    store = torch.distributed.FileStore(str(tmp_path / "rendezvous"), 1)
    backend = connect(store, 0, 1, True, "127.0.0.1")
    group, x = Group(0, 1, backend), torch.ones(2, 3, device="cuda")
    assert group.concatenate(group.broadcast(group.sum(x)), 3).tolist() == [[1] * 3] * 2
    assert group.concatenate(x, 3, everywhere=False).equal(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = group.broadcast(group.concatenate(group.sum(x * 2), 3, everywhere=False))
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [[8] * 3] * 2
    del graph
    backend.abort()
