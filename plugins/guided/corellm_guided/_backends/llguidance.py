"""llguidance: an Earley parser over a lazy lexer. It compiles in milliseconds."""

import json
from collections.abc import Sequence
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper

from corellm_guided._backends import Backend, Grammar
from corellm_guided._constraint import Constraint
from corellm_guided._vocabulary import Mask, Vocabulary

# Forcing would allow only the tokenizer's own spelling of fixed text, which a request may ban.
_HEADER = '%llguidance {"no_forcing": true}\n'


class _Tokens:
    """What TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [*vocabulary.tokens, b"<end>"]
        self.eos_token_id = vocabulary.end
        self.special_token_ids = [vocabulary.end]
        self._vocabulary = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return []


class LLGuidance(Backend):
    name = "llguidance"

    def __init__(self, vocabulary: Vocabulary, timeout: float) -> None:
        super().__init__(vocabulary, timeout)
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))
        self._executor = LLExecutor()

    def compile(self, constraint: Constraint, parsed: Any) -> Grammar:
        schema = parsed.root | {"x-guidance": {"whitespace_pattern": constraint.whitespace}}
        matcher = LLMatcher(
            self._tokenizer, f"{_HEADER}start: %json {json.dumps(schema)}", log_level=0
        )
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return Grammar(self, matcher)

    def start(self, grammar: Grammar) -> LLMatcher:
        return grammar.compiled.deep_copy()

    def accept(self, matcher: LLMatcher, token: int) -> bool:
        return matcher.try_consume_tokens([token]) == 1

    def accept_each(self, jobs: list[tuple[LLMatcher, int]]) -> Sequence[bool]:
        return self._executor.consume_token_par(jobs)

    def rollback(self, matcher: LLMatcher, count: int) -> None:
        matcher.rollback(count)

    def fill(self, jobs: list[tuple[LLMatcher, int]], masks: Mask) -> None:
        self._executor.unsafe_compute_mask_ptr(
            jobs, masks.ctypes.data, masks.strides[0], len(masks)
        )

    def failure(self, matcher: LLMatcher) -> str:
        return matcher.get_error().partition("\n")[0]
