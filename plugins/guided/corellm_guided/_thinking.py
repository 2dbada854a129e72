"""Tells a model's thought from its answer, token by token."""

import enum
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class Phase(enum.Enum):
    UNDECIDED = enum.auto()
    """The first token may open a thought, or begin the answer."""
    THOUGHT = enum.auto()
    TWO_BREAKS = enum.auto()
    """The thought has ended. Models are trained to leave a blank line before the answer."""
    ONE_BREAK = enum.auto()
    ANSWER = enum.auto()
    ENDED = enum.auto()


def find_markers(tokenizer: Any) -> tuple[int, int] | None:
    """The ids of <think> and </think>, if transformers' `tokenizer` has both."""
    added = tokenizer.get_added_vocab() if tokenizer is not None else {}
    if "<think>" in added and "</think>" in added:
        return added["<think>"], added["</think>"]
    return None


@dataclass(frozen=True)
class Thinking:
    open: int
    close: int
    breaks: Mapping[int, int]
    """The tokens that are one or two line breaks, and how many each is."""
    special: Container[int]
    in_plain_text: bool
    """Whether a thought may follow a prompt that is no conversation."""

    def phase_after_prompt(self, prompt: Sequence[int]) -> Phase:
        """A chat template may open the thought itself, or turn it off with an empty one."""
        for token in reversed(prompt):
            if token == self.open:
                return Phase.THOUGHT
            if token == self.close:
                return Phase.ANSWER
            if token in self.special:  # what lies before it belongs to an earlier turn
                return Phase.UNDECIDED
        return Phase.UNDECIDED if self.in_plain_text else Phase.ANSWER

    def openings(self, phase: Phase) -> list[int]:
        """The tokens that may come before the answer's first, outside a thought."""
        if phase is Phase.UNDECIDED:
            return [self.open]
        room = {Phase.TWO_BREAKS: 2, Phase.ONE_BREAK: 1}.get(phase, 0)
        return [token for token, count in self.breaks.items() if count <= room]

    def after(self, phase: Phase, token: int) -> Phase | None:
        """The phase that follows `token`, or None if it is part of the answer."""
        if phase is Phase.THOUGHT:
            return Phase.TWO_BREAKS if token == self.close else phase
        if token not in self.openings(phase):
            return None
        if phase is Phase.UNDECIDED:
            return Phase.THOUGHT
        half = phase is Phase.TWO_BREAKS and self.breaks[token] == 1
        return Phase.ONE_BREAK if half else Phase.ANSWER

    def answer_start(self, phase: Phase, output: Sequence[int]) -> int | None:
        """Where in `output` the answer begins, or None if the thought has not ended."""
        for index, token in enumerate(output):
            following = self.after(phase, token)
            if following is None:
                return index
            phase = following
        return None if phase is Phase.THOUGHT else len(output)
