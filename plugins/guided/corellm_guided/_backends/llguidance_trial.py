"""Keeps from the engine's process the work that llguidance does not limit.

It recurses along a chain of rules, and can overflow its stack. It can also take minutes and
gigabytes for a run of optional parts in a regex, or for several `multipleOf` on one number. So all
but small grammars without a client's regex or factor first run in the sandbox.
"""

from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from corellm_guided._native.sandbox import JobError, Sandbox

_SHORT_TEXT, _LARGE_TEXT, _MANY_RULES = 500, 256 * 2**10, 1000
# Sets of tokens that are allowed wholesale where a string has room for them. The default's steps
# of 10 and 30 characters leave thousands of tokens to be tried one by one in a bounded string.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [_IN_STRING + count for count in ("{1,8}", "{1,12}", "{1,16}", "+")]


class _Tokens:
    """What TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = [*tokens, b"<end>"]
        self.eos_token_id = len(tokens)
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize, which only forcing needs."""
        return []


def load(tokens: list[bytes]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens)), slices=_SLICES)


def _load_nothing() -> None:
    """Unpickling this function imports the library, which is all that some jobs need."""


def _compile(tokenizer: LLTokenizer, grammar: str) -> None:
    LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()


def _validate(_: None, grammar: str) -> str:
    return LLMatcher.validate_grammar(grammar)


def _convert(_: None, grammar: str) -> str:
    return gbnf_to_lark(grammar)


_plain_sandbox = Sandbox("llguidance", _load_nothing, reuses=True)
_validate_short = lru_cache(1024)(LLMatcher.validate_grammar)  # Schemas share their scalars.


def _is_large(grammar: str) -> bool:
    rules = grammar.count("\\n") + grammar.count("$ref")  # It is JSON, which escapes line breaks.
    return len(grammar) > _LARGE_TEXT or rules > _MANY_RULES


def is_plain(schema: str) -> bool:
    """Whether the JSON text of a lowered schema has no regex and no factor."""
    return '"pattern' not in schema and '"multipleOf"' not in schema


def validation_error(grammar: str) -> str:
    """What llguidance finds wrong with the grammar of a JSON schema, or "" if nothing."""
    if is_plain(grammar) and not _is_large(grammar):
        is_short = len(grammar) <= _SHORT_TEXT
        return _validate_short(grammar) if is_short else LLMatcher.validate_grammar(grammar)
    try:
        return _plain_sandbox.run(_validate, grammar)
    except JobError as error:
        return str(error)


def crash_of(sandbox: Sandbox, grammar: str, is_simple: bool) -> str:
    """Why llguidance must not be given `grammar`, or "" if it may be.

    The setup of `sandbox` is `load` with the real tokens, since the cost depends on them.
    """
    if not is_simple or _is_large(grammar):
        try:
            sandbox.run(_compile, grammar, is_trial=True)
        except JobError as error:
            return str(error)
    return ""


def ebnf_as_lark(grammar: str) -> str:
    """Raises a JobError. The converter is Python, but it has no limit on its time."""
    return _plain_sandbox.run(_convert, grammar)
