"""Logits go only to rank 0, and the ranks agree on when the sampling graphs run."""

import gc
from types import SimpleNamespace

import torch

from corellm import SamplingParams
from corellm.core.execution.model_runner import Forward
from corellm.core.ranks.rank import Rank
from corellm.core.readout.sampling_graphs import SamplingGraphs


def imitate_graphs(worker):
    """A CPU has no graphs, so each replay runs the function that a GPU would have recorded."""
    runner, worker.replays = worker.model_runner, []
    rank = next(o for o in gc.get_objects() if type(o) is Rank and vars(o).get("runner") is runner)
    ids = torch.zeros(8, dtype=torch.int64)
    buffers, forward = Forward(torch.zeros(8, 64), ids, ids.clone()), runner.forward

    def forward_into_buffers(*arguments):
        result = forward(*arguments)
        runner.fill_with_padding(8)
        for buffer, values in zip(buffers[:3], result, strict=False):
            buffer[: len(values)] = values[:8]
        runner.was_graph = True
        return result

    def graph(kind, work):
        return SimpleNamespace(replay=lambda: (worker.replays.append(kind), work()))

    class Imitations(dict):
        def capture(self, work):
            self.update({kind: graph(kind, each) for kind, each in work.items()})

    runner.forward, runner._result, runner._packed = forward_into_buffers, buffers, buffers.slots
    sampling = rank.readouts[-1]
    sampling._graphs = SamplingGraphs(runner, rank.slots, sampling.sampler, rank.group)
    sampling._graphs.capture(SimpleNamespace(new_set=Imitations), 8)


def check_imitated_graphs(llm, plain, prompts):
    options = [{"logit_bias": {65: 2}}, {"logprobs": 2, "presence_penalty": 1}, {"logprobs": 3}]
    options += [{"repetition_penalty": 1.5}, {"top_k": 5, "min_p": 0.1}]
    params = [
        SamplingParams(seed=number, max_tokens=4 * number, ignore_eos=True, **each)
        for number, each in enumerate(options, 1)
    ]
    llm.collective_rpc(imitate_graphs)
    found, expected = (engine.generate(prompts, params) for engine in (llm, plain))
    assert [result["token_ids"] for result in found] == [r["token_ids"] for r in expected]
    ranked = [[list(step) for step in r[2].outputs[0].logprobs] for r in (found, expected)]
    assert ranked[0] == ranked[1]
    return llm.collective_rpc(lambda worker: [needs.name for *_, needs in worker.replays])


def test_a_step_that_captures_its_graph_samples_once(cpu_llm, shared_llm, random_prompts):
    """Four rows, two and one each have a step that finds no graph."""
    replays = check_imitated_graphs(cpu_llm(), shared_llm, random_prompts(3, 4, 5, 6, 7))
    assert replays == [["EXTRAS"] * 6 + ["DRAW"] * 3]


def test_two_ranks_keep_the_sampling_graphs(cpu_llm, shared_llm, random_prompts):
    llm = cpu_llm(tensor_parallel_size=2)

    def widths(worker):
        hidden, runner = torch.zeros(1, 64), worker.model_runner
        return runner.logits(hidden, hidden[0].long()).shape[1], runner.model.logits(hidden).shape[
            1
        ]

    assert llm.collective_rpc(widths) == [(272, 272), (136, 272)]
    first, second = check_imitated_graphs(llm, shared_llm, random_prompts(3, 4, 5, 6, 7))
    assert first == second == ["EXTRAS"] * 8 + ["DRAW"] * 4
