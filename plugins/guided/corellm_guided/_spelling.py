"""Spells forced text in the tokens that the model is used to."""

from typing import Any

from corellm_guided._vocabulary import Vocabulary


def usual_tokens(tokenizer: Any, vocabulary: Vocabulary, last: int, text: bytes) -> list[int]:
    """The tokens of `text` behind the token `last`, as far as what follows cannot change them."""
    whole = text.decode(errors="ignore")
    if not whole or not text.startswith(text := whole.encode()):
        return []
    before = vocabulary.tokens[last] if last < vocabulary.end else b""
    # A line break stands in where `last` would merge with the text. Some tokenizers need
    # something there, or they add a space.
    for context in (before.decode(errors="ignore"), "\n"):
        if tokens := _ending(vocabulary, _encode(tokenizer, context + whole), text):
            return tokens[:-1] if vocabulary.can_grow(tokens[-1]) else tokens
    return []


def _encode(tokenizer: Any, text: str) -> list[int]:
    # transformers' own `encode` may change settings that other threads are using.
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        return backend.encode(text, add_special_tokens=False).ids
    return tokenizer.encode(text, add_special_tokens=False)


def _ending(vocabulary: Vocabulary, tokens: list[int], text: bytes) -> list[int]:
    """The last of `tokens`, if some number of them add up to exactly `text`."""
    for at in reversed(range(len(tokens))):
        piece = vocabulary.tokens[tokens[at]] if tokens[at] < vocabulary.end else b""
        if not piece or not text.endswith(piece):
            break
        text = text.removesuffix(piece)
        if not text:
            return tokens[at:]
    return []
