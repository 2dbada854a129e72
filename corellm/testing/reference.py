"""Holds corellm's results against transformers'."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from corellm.outputs import Logprob, RequestOutput


def reference_model(model: str | Path, device: str = "cpu") -> Any:
    """transformers' own model, in float32."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return loaded.to(device).eval()


def assert_matches(
    reference: Any,
    results: Sequence[RequestOutput],
    *,
    tolerance: float = 1e-3,
    greedy_among: int | None = None,
) -> float:
    """Check every log-probability in `results`, and return the largest difference.

    With `greedy_among`, each generated token must also be the reference's first choice among that
    many ids, which is the tokenizer's size.
    """
    differences = []
    for result in results:
        for output in result.outputs:
            ids, start = result.prompt_token_ids + output.token_ids, len(result.prompt_token_ids)
            with torch.no_grad():
                logits = reference(torch.tensor([ids], device=reference.device)).logits[0, :-1]
            expected = logits.float().log_softmax(dim=-1)
            if greedy_among is not None:
                best = expected[start - 1 :, :greedy_among].argmax(dim=-1).tolist()
                if best != output.token_ids:
                    raise AssertionError(f"Expected tokens {best}, got {output.token_ids}.")
            differences += _differences(expected, (result.prompt_logprobs or [])[1:], 0)
            differences += _differences(expected, output.logprobs or [], start - 1)
    if not differences:
        raise AssertionError("There is nothing to compare. Set logprobs or prompt_logprobs.")
    worst = float(torch.tensor(differences).max())
    if not worst <= tolerance:
        raise AssertionError(f"Log-probabilities differ by up to {worst:.3g}, over {tolerance}.")
    return worst


def _differences(
    expected: torch.Tensor, found: Sequence[dict[int, Logprob] | None], first: int
) -> list[float]:
    entries = [
        (position, token, entry.logprob)
        for position, ranked in enumerate(found, first)
        for token, entry in (ranked or {}).items()
    ]
    if not entries:
        return []
    positions, tokens, values = map(list, zip(*entries, strict=True))
    return (expected[positions, tokens].cpu() - torch.tensor(values)).abs().tolist()


def metric(llm: Any, name: str) -> Any:
    """The value of the counter or gauge "corellm:`name`", summed over its labels."""
    values = [found.value for found in llm.get_metrics() if found.name == f"corellm:{name}"]
    if not values:
        raise KeyError(f"There is no metric corellm:{name}.")
    return sum(values)
