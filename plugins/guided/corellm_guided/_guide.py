"""One sequence's place in its constraint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from corellm.plugins import RequestView
from corellm_guided._backends import Backend, Grammar, Matcher
from corellm_guided._closing.budget import Budget
from corellm_guided._pace import Pace
from corellm_guided._thinking import Phase, Thinking
from corellm_guided._thought_calls import ThoughtCalls
from corellm_guided._vocabulary import Mask


@dataclass(slots=True)
class Guide:
    grammar: Grammar
    backend: Backend
    matcher: Matcher
    ends: frozenset[int]
    """The tokens that may follow a complete answer, and nothing else."""
    seen: int
    """How many of the request's tokens it has taken in, the prompt's included."""
    pace: Pace
    phase: Phase = Phase.ANSWER
    partial: bytes = b""
    """The start of a thought's tag, with which the text ends."""
    thinking: Thinking | None = None
    first_mask: Mask | None = None
    """It replaces the matcher's where the first token's space does not count."""
    thought_calls: ThoughtCalls | None = None
    may_be_empty: bool = False
    """Whether the answer may be. It is set only with `thought_calls`."""
    thought_limit: int | None = None
    """The position in the output at which a thought that is still open is ended."""
    budget: Budget | None = None
    """Set with `close_on_length`."""
    recache: Callable[[], None] | None = None
    """Puts its compiled constraint back in the cache, where the final check looks for it."""
    writes_json: bool = False
    may_guess: bool = False
    """Whether its forced tokens are offered as drafts."""
    guess: Sequence[int] = ()
    guessed_at: int = 0
    """Where in the request's tokens `guess` starts."""
    vain_looks: int = 0
    """How often in a row nothing was forced. The next look waits for `rest_until` tokens."""
    rest_until: int = 0
    is_closed: bool = False
    """Set when its request has ended, so that a worker starts no further mask for it."""
    _committed: tuple[Phase, bytes, int] | None = None
    """The phase, the partial tag and the length of `thought_calls` before the first draft."""
    _drafted: int = 0

    @property
    def expects_slow_mask(self) -> bool:
        return bool(self.grammar.slow_mask_seconds or (self.budget and self.budget.will_search))

    def plan_next_mask(self) -> None:
        """Keep the next mask off the step loop if it may be slow, however quick the last was."""
        if self.expects_slow_mask:
            self.pace.trial = max(self.pace.trial, 1)

    def take(self, token: int) -> bool:
        """Advance by a token. False if it is illegal."""
        return self._advance(token) is not None

    def take_draft(self, token: int) -> bool:
        """Advance until `drop_drafts`. False if the token is illegal."""
        if self._committed is None:
            watched = 0 if self.thought_calls is None else len(self.thought_calls)
            self._committed = self.phase, self.partial, watched
        count = self._advance(token)
        self._drafted += count or 0
        return count is not None

    def _advance(self, token: int) -> int | None:
        """Return how many tokens the matcher took, or None if it refused them."""
        if self.phase is Phase.ENDED or token in self.ends:
            self.phase = Phase.ENDED
            return 0
        if self.phase is Phase.ANSWER or self.thinking is None:
            return 1 if self.backend.accept(self.matcher, token) else None
        self.phase, self.partial, answer = self.thinking.after(self.phase, self.partial, token)
        if self.phase is Phase.THOUGHT and self.thought_calls is not None:
            self.thought_calls.push(self.thinking.text(token))
        if not answer:
            return 0
        vocabulary = self.backend.vocabulary
        tokens = [token] if answer == vocabulary.tokens[token] else vocabulary.spell(answer)
        return len(tokens) if tokens and self.backend.accept_all(self.matcher, tokens) else None

    def drop_drafts(self) -> None:
        if self._drafted:
            self.backend.rollback(self.matcher, self._drafted)
        if self._committed is not None:
            self.phase, self.partial, watched = self._committed
            if self.thought_calls is not None:
                self.thought_calls.keep(watched)
        self._committed, self._drafted = None, 0

    def report(self, request: RequestView) -> None:
        """Bring the request's result fields up to date with its committed tokens."""
        if self.budget is not None:
            produced = len(request.token_ids) - request.num_prompt_tokens
            request.result_fields["forced_from_token"] = self.budget.commit(produced)
