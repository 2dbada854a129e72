"""How many tokens a step may take. In two cases that is fewer than `max_num_batched_tokens`.

While requests queue for a full engine, finishing one prompt sooner gains nothing. Prompts are then
spread over more steps, where they use the arithmetic that decoding leaves idle. That raises the
throughput. And when a few prompts arrive beside requests that are decoding, smaller steps keep
those from pausing for long, at little cost to the prompts.
"""

from collections.abc import Collection
from math import ceil

from corellm.core.scheduling.request import Request

_WHEN_FULL, _BESIDE_DECODING = 1024, 2048  # Smaller steps would make poor use of a GPU.
_FEW_WAITING = 4
_MULTIPLE = 256  # Such sizes need no padding in a CUDA graph.
_ABOVE_AVERAGE = 2.5  # Most steps then hold no prompt, and the budget can follow a rising load.
_STEPS_AVERAGED = 32


class TokenBudget:
    def __init__(self, most: int) -> None:
        self.most, self._average = most, 0.0

    def for_step(self, running: Collection[Request], waiting: int, free_share: float) -> int:
        """`free_share` is that of the blocks or of the slots, whichever is smaller."""
        is_full = waiting > 0 and free_share <= 1 / 8
        is_decoding = any(request.num_output_tokens for request in running)
        if not is_decoding or not (is_full or waiting <= _FEW_WAITING):
            return self.most
        least = _WHEN_FULL if is_full else _BESIDE_DECODING
        wanted = max(least, _ABOVE_AVERAGE * max(self._average, len(running)))
        return min(self.most, ceil(wanted / _MULTIPLE) * _MULTIPLE)

    def record(self, tokens: int) -> None:
        self._average += (tokens - self._average) / _STEPS_AVERAGED
