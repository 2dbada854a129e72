#!/usr/bin/env python3
"""Time an engine with and without speculation, in alternating rounds; print a JSON line each.

    python benchmarks/speculation.py ngram-edit draft-chat ngram-useless draft-useless
    python benchmarks/speculation.py --model models/qwen3-8b verify-cost
    python benchmarks/speculation.py --model MODEL --draft HEAD eagle3-chat eagle3-cost

The `useless` cases take `--model`, `--draft` and `--requests`. So that drafts are made and then
fail, their prompts hold every token that may be sampled, and sampling is very hot.
"""

import argparse
import gc
import json
import random
import statistics
import time
from typing import Any

from corellm import LLM, SamplingParams
from corellm.plugins import DraftRuntime, DraftStep, Proposer, hookimpl
from corellm.testing import metric

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_max": 4,
    "prompt_lookup_min": 2,
}
EDIT = """Repeat the following text word for word, but change the name Anna to Maria.

Anna opened the bakery at five every morning, long before the first bus came down the hill. She \
weighed the flour, lit the ovens and wrote the day's prices on a small blackboard. By seven the \
queue reached the corner, and Anna knew most of the people in it by name. In the afternoon she \
counted the takings, ordered butter for the week and walked home along the river."""
QUESTION = "Write a Python function that checks whether a number is prime, and explain it briefly."
OTHER_QUESTIONS = [  # train_eagle3.py never sees these.
    "How do volcanoes form?",
    "I keep forgetting people's names. What can I do?",
    "Compare renting a flat with buying one.",
    "Describe a day in the life of a nurse.",
    "Which is better for a small shop, cash or cards?",
    QUESTION,
]


class Constant(Proposer):
    """Four drafts that cost nothing to make, so that only their verification is timed."""

    max_drafts = 4

    @hookimpl
    def corellm_proposer(self) -> Proposer:
        return self

    def attach(self, runtime: DraftRuntime) -> None:
        self.drafts = runtime.lengths.new_full([len(runtime.lengths), self.max_drafts], 7)

    def propose(self, step: DraftStep) -> Any:
        return self.drafts[: int(step.sampled.sum()), : step.num_drafts]


def noise(llm: LLM, args: argparse.Namespace, number: int) -> list[Any]:
    draw, alphabet = random.Random(number), range(100, 112)
    prompts = [draw.choices(alphabet, k=128) for _ in range(args.requests)]
    params = SamplingParams(
        max_tokens=args.tokens, temperature=100, allowed_token_ids=alphabet, seed=number
    )
    return llm.generate(prompts, params, use_tqdm=False)


def run(name: str, args: argparse.Namespace) -> dict[str, Any]:
    draft = {"model": args.draft, "num_speculative_tokens": 5}
    head = {"method": "eagle3", "model": args.draft, "num_speculative_tokens": 3}
    if args.always:
        head |= {"num_speculative_tokens": args.always, "adaptive": False}
    model, options, questions = {
        "ngram-edit": (SMOL.format("360M"), {"speculative_config": NGRAM}, [EDIT]),
        "draft-chat": (SMOL.format("1.7B"), {"speculative_config": draft}, [QUESTION]),
        "eagle3-chat": (args.model, {"speculative_config": head}, OTHER_QUESTIONS),
        "eagle3-cost": (args.model, {"speculative_config": head | {"adaptive": False}}, None),
        "eagle3-useless": (args.model, {"speculative_config": head}, None),
        "ngram-useless": (args.model, {"speculative_config": NGRAM}, None),
        "draft-useless": (args.model, {"speculative_config": draft}, None),
        "verify-cost": (args.model, {"plugins": [Constant()]}, None),
    }[name]
    common = {"max_model_len": 1024, "gpu_memory_utilization": 0.45, "capture_at_start": True}
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with LLM(model, **common) as plain, LLM(model, **common, **options) as drafting:
        for number in range(args.rounds):
            tokens = []
            for llm in (plain, drafting):
                llm.reset_prefix_cache()
                gc.collect()  # or one side would pay for the other's garbage
                start = time.perf_counter()
                if questions:
                    params = SamplingParams(temperature=0, max_tokens=args.tokens)
                    chats = [[{"role": "user", "content": each}] for each in questions]
                    results = [llm.chat(chat, params, False)[0] for chat in chats]
                else:
                    results = noise(llm, args, number)
                tokens.append([result["token_ids"] for result in results])
                seconds[llm is drafting].append(
                    (time.perf_counter() - start) / sum(map(len, tokens[-1]))
                )
        counts = {m.name.partition("num_")[2]: m for m in drafting.get_metrics()}
        made = metric(drafting, "generation_tokens")
    return {
        "case": name,
        "plain_tokens_per_s": round(1 / statistics.median(seconds[False]), 1),
        "ratio": round(statistics.median(seconds[False]) / statistics.median(seconds[True]), 3),
        "rounds": [round(a / b, 2) for a, b in zip(*seconds.values(), strict=True)],
        "drafted": counts["draft_tokens"].value,
        "accepted": counts["accepted_tokens"].value,
        "tokens_per_step": round(made / (made - counts["accepted_tokens"].value), 2),
        "same_tokens": tokens[0] == tokens[1],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--model", default=SMOL.format("360M"))
    parser.add_argument("--draft", default=SMOL.format("135M"))
    parser.add_argument("--always", type=int, help="have a head draft this many in every step")
    parser.add_argument("--requests", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    arguments = parser.parse_args()
    for case in arguments.names:
        print(json.dumps(run(case, arguments)), flush=True)
