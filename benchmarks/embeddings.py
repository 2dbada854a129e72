#!/usr/bin/env python3
"""Embed texts of mixed lengths with corellm and with sentence-transformers, in turns."""

import argparse
import json
import random
import statistics
import time

import numpy as np
from sentence_transformers import SentenceTransformer

from corellm import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    llm = LLM(args.model, device=args.device, dtype="float32")
    peer = SentenceTransformer(args.model, device=args.device)
    draw = random.Random(0)
    words = sorted(word for word in llm.get_tokenizer().get_vocab() if word.isalpha())
    lengths = [min(200, 3 + int(draw.expovariate(1 / 45))) for _ in range(args.texts)]
    texts = [" ".join(draw.choices(words, k=length)) for length in lengths]

    def ours(some: list[str]) -> np.ndarray:
        results = llm.embed(some, truncate_prompt_tokens=-1, use_tqdm=False)
        return np.array([result.outputs.embedding for result in results])

    sides = {"corellm": ours, "sentence-transformers": peer.encode}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    vectors = [embed(texts[:32]) for embed in sides.values()]
    for _ in range(args.rounds):
        for name, embed in sides.items():
            began = time.perf_counter()
            vectors.append(embed(texts))
            seconds[name].append(round(time.perf_counter() - began, 2))
    first, second = map(statistics.median, seconds.values())
    difference = float(abs(vectors[-1] - vectors[-2]).max())
    print(json.dumps(seconds | {"speed ratio": round(second / first, 2), "difference": difference}))


if __name__ == "__main__":
    main()
