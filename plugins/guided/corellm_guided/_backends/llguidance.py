"""llguidance: an Earley parser over a lazy lexer. It compiles in milliseconds."""

import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from corellm_guided._backends import Backend, Grammar, UnsupportedError
from corellm_guided._backends.lark import TagRules, json_rule, terminal
from corellm_guided._backends.llguidance_json import enforceable, first_line
from corellm_guided._constraint import Constraint
from corellm_guided._schema.document import Gap, Schema
from corellm_guided._sources import GrammarText, whitespace_tree
from corellm_guided._tags.reading import Tags
from corellm_guided._vocabulary import Mask, Vocabulary

# Forcing would allow only the tokenizer's own spelling of fixed text, which a request may ban.
# The options go last, so that errors give the line numbers of the user's grammar.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_BYTES_PER_CHAR = 100
# Sets of tokens that are allowed wholesale where a string has room for them. The default's steps
# of 10 and 30 characters leave thousands of tokens to be tried one by one in a bounded string.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [_IN_STRING + count for count in ("{1,8}", "{1,12}", "{1,16}", "+")]
_STATEFUL_OPTION = re.compile(r"(?m)^[ \t]*\w+\s*\[[^]\n]*\b(stop|max_tokens|temperature)\s*=")


class _Tokens:
    """What TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [*vocabulary.tokens, b"<end>"]
        self.eos_token_id = vocabulary.end
        self.special_token_ids = [vocabulary.end]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize, which only forcing needs."""
        return []


class LLGuidance(Backend):
    name = "llguidance"

    def __init__(self, vocabulary: Vocabulary, timeout: float) -> None:
        super().__init__(vocabulary, timeout)
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)), slices=_SLICES)
        self._executor = LLExecutor()

    def compile(self, constraint: Constraint, parsed: Any) -> Grammar:
        if isinstance(parsed, Schema):
            return self._compile_schema(constraint, parsed)
        gaps: list[Gap] = []
        if isinstance(parsed, Tags):
            if parsed.part is None:
                raise UnsupportedError(f"does not support {parsed.exotic} in a structural tag.")
            rules = TagRules(parsed.part, whitespace_tree(constraint))
            lark, gaps = rules.lark, rules.gaps
        elif isinstance(parsed, GrammarText):
            lark = _as_lark(parsed)
        else:
            lark = f"start: {terminal(parsed)}"
        matcher = self._matcher(lark)
        if matcher.is_error():
            reason = self.failure(matcher)
            raise UnsupportedError(f"cannot compile the {constraint.kind}: {reason}.")
        return Grammar(self, matcher, gaps, size=_BYTES_PER_CHAR * len(lark))

    def _compile_schema(self, constraint: Constraint, schema: Schema) -> Grammar:
        whitespace, matchers = whitespace_tree(constraint), []

        def attempt(candidate: dict[str, Any]) -> str:
            matchers.append(self._matcher(f"start: {json_rule(candidate, whitespace)}"))
            return self.failure(matchers[-1])

        lowered = enforceable(schema, attempt)
        size = _BYTES_PER_CHAR * len(constraint.source)
        return Grammar(self, matchers[-1], lowered.gaps, lowered.schema, size)

    def _matcher(self, lark: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark + _OPTIONS), log_level=0)

    def start(self, grammar: Grammar) -> LLMatcher:
        return grammar.compiled.deep_copy()

    def accept(self, matcher: LLMatcher, token: int) -> bool:
        return matcher.try_consume_tokens([token]) == 1

    def accept_all(self, matcher: LLMatcher, tokens: list[int]) -> bool:
        return matcher.validate_tokens(tokens) == len(tokens) and matcher.consume_tokens(tokens)

    def accept_each(self, jobs: list[tuple[LLMatcher, int]]) -> Sequence[bool]:
        # A token takes microseconds, which is less than waking the pool's threads does.
        return [matcher.consume_token(token) for matcher, token in jobs]

    def rollback(self, matcher: LLMatcher, count: int) -> None:
        matcher.rollback(count)

    def is_complete(self, matcher: LLMatcher) -> bool:
        return matcher.is_accepting()

    def fill(self, jobs: list[tuple[LLMatcher, int]], masks: Mask) -> None:
        self._executor.unsafe_compute_mask_ptr(jobs, masks.ctypes.data, masks[0].nbytes, len(masks))

    def failure(self, matcher: LLMatcher) -> str:
        return first_line(matcher.get_error())


def _as_lark(grammar: GrammarText) -> str:
    if grammar.is_lark:
        if found := _STATEFUL_OPTION.search(grammar.text):
            raise ValueError(f"The rule option {found[1]}= is not supported in a grammar.")
        return grammar.text
    try:
        return gbnf_to_lark(grammar.text)
    except Exception as error:  # its own, and bare ones for an undefined rule
        raise UnsupportedError(f"cannot read the grammar: {error}.") from None
