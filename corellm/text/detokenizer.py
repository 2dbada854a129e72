"""Turns one completion's tokens into text as they come, and finds its stop strings."""

import codecs
from collections.abc import Sequence

from corellm.sampling_params import SamplingParams
from corellm.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """`text[:settled]` never changes, so it may be streamed."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._decoder = _Utf8Decoder("replace")
        self._prompt_tail: Sequence[int] = prompt[-3:]
        self._longest_stop = max(map(len, params.stop), default=0)
        self._ended = False
        self.text = ""

    def add(self, tokens: Sequence[int]) -> None:
        data = self._tokenizer.text_bytes(tokens, self._params.skip_special_tokens)
        if data and self._prompt_tail:
            if data[0] & 0xC0 == 0x80:  # it completes a character that the prompt began
                self._decoder.decode(self._tokenizer.text_bytes(self._prompt_tail, False))
            self._prompt_tail = ()
        self.text += self._decoder.decode(data)

    def add_and_find_stop(self, token: int) -> str | None:
        """If this token completes a stop string, end the text there and return the string."""
        before = len(self.text)
        self.add([token])
        matches = []
        for stop in self._params.stop:
            at = self.text.find(stop, max(0, before - len(stop) + 1))
            if at >= 0:
                matches.append((at + len(stop), at, stop))
        if not matches:
            return None
        end, at, stop = min(matches)  # the first to be complete, wherever the tokens were cut
        self.text = self.text[: end if self._params.include_stop_str_in_output else at]
        self._ended = True
        return stop

    def end(self) -> None:
        if not self._ended:
            self.text += self._decoder.decode(b"", final=True)
            self._ended = True

    @property
    def settled(self) -> int:
        """The length of the text, less an ending that may yet become a stop string."""
        if not self._ended and not self._params.include_stop_str_in_output:
            for at in range(max(0, len(self.text) - self._longest_stop + 1), len(self.text)):
                ending = self.text[at:]
                if any(stop.startswith(ending) for stop in self._params.stop):
                    return at
        return len(self.text)
