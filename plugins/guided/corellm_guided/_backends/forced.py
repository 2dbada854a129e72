"""Reads from a matcher's masks the text that it is about to force.

The libraries' own calls for this have no limit on the length, and so none on the time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from corellm_guided._vocabulary import Mask, Vocabulary, allowed, allows

if TYPE_CHECKING:
    from corellm_guided._backends import Backend, Matcher

_MAX_PIECES = 24
_MAX_WORDS = 128  # a mask with more words in use leaves a choice


def forced_text(backend: Backend, matcher: Matcher) -> bytes:
    """A guess, which is exact but for the rest of a word and the colon after a key."""
    vocabulary = backend.vocabulary
    taken: list[int] = []
    while len(taken) < _MAX_PIECES:
        mask = backend.next_mask(matcher)
        token = _forced_token(vocabulary, mask)
        if token is None or not backend.accept(matcher, token):
            break
        taken.append(token)
    if taken:
        backend.rollback(matcher, len(taken))
    text = vocabulary.text(taken)
    if text.endswith(b'"'):
        colon, quote = (
            any(allows(mask, token) for token in vocabulary.ids.get(char, ()))
            for char in (b":", b'"')
        )
        if colon and not quote:  # whitespace may come first, but hardly ever does
            text += b": "
    return text


def _forced_token(vocabulary: Vocabulary, mask: Mask) -> int | None:
    """The longest allowed token with which all the others agree."""
    if allows(mask, vocabulary.end) or np.count_nonzero(mask) > _MAX_WORDS:
        return None
    tokens = {vocabulary.tokens[token]: token for token in allowed(mask)}
    if len({text[:1] for text in tokens}) != 1:
        return None
    texts = sorted(tokens)
    longest = [a for a, b in zip(texts, [*texts[1:], b""], strict=True) if not b.startswith(a)]
    agreed = [t for t in texts if longest[0].startswith(t) and longest[-1].startswith(t)]
    # A choice may hide inside a token, where no other token spells it. In a word that is rare.
    fitting = [text for text in agreed if len(text) == 1 or text.strip().isalnum()]
    return tokens[fitting[-1]] if fitting else None
