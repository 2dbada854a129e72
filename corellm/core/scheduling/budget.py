"""How many tokens a step may take.

While requests queue for a full engine, finishing one prompt sooner gains nothing. Prompts are then
spread over more steps, where they use the arithmetic that decoding leaves idle. That raises the
throughput, and shortens the longest gaps between tokens.
"""

from math import ceil

_LEAST = 1024  # Smaller steps would make poor use of a GPU.
_MULTIPLE = 256  # Such sizes need no padding in a CUDA graph.
_ABOVE_AVERAGE = 2.5  # Most steps then hold no prompt, and the budget can follow a rising load.
_STEPS_AVERAGED = 32


class TokenBudget:
    def __init__(self, most: int) -> None:
        self._most, self._average = most, 0.0

    def for_step(self, is_full: bool, running: int) -> int:
        if not is_full:
            return self._most
        wanted = max(_LEAST, _ABOVE_AVERAGE * max(self._average, running))
        return min(self._most, ceil(wanted / _MULTIPLE) * _MULTIPLE)

    def record(self, tokens: int) -> None:
        self._average += (tokens - self._average) / _STEPS_AVERAGED
