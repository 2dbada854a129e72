"""The forms that a prompt can take."""

import uuid
from collections.abc import Sequence
from typing import NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt", "random_uuid"]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    """Requests share cached prefixes only when their salts are equal."""


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]
    """Reported back in the result; never tokenized."""
    cache_salt: NotRequired[str]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt


def random_uuid() -> str:
    """Return a fresh request id."""
    return uuid.uuid4().hex
