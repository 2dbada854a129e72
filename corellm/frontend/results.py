"""Gathers the engine's updates into the results that users get."""

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from corellm.core.messages import Scores, Update
from corellm.frontend.prompts import Prompt
from corellm.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from corellm.sampling_params import RequestOutputKind, SamplingParams
from corellm.text.detokenizer import Detokenizer
from corellm.text.tokenizer import Tokenizer

logger = logging.getLogger("corellm")

# Requests take turns to make text of this many tokens, while the device is busy with a step.
# Otherwise the device would wait for all of it when a batch ends.
_TEXT_INTERVAL = 32


class _Choice:
    """One completion. Unless it has stop strings, its tokens become text in runs."""

    def __init__(self, index: int, params: SamplingParams, text: Detokenizer | None) -> None:
        self.whole = CompletionOutput(index, "", [])
        if params.logprobs is not None:
            self.whole.logprobs, self.whole.cumulative_logprob = [], 0.0
        self._params, self._text = params, text
        self._decoded = 0
        self._sent_tokens = self._sent_text = 0
        self._sent_end = False

    def add(self, update: Update) -> int:
        """Take an update's tokens up to the first stop string, and return how many those are."""
        whole, params, tokens = self.whole, self._params, update.token_ids
        before = len(whole.token_ids)
        whole.token_ids += tokens
        whole.finish_reason, whole.error = update.finish_reason, update.error
        if update.finish_reason == "stop" and tokens and tokens[-1] in params.stop_token_ids:
            whole.stop_reason = tokens[-1]
        if params.stop and self._text is not None:
            for token in self._undecoded():
                self._decoded += 1
                if self._decoded <= params.min_tokens:
                    self._text.add([token])
                elif (stop := self._text.add_and_find_stop(token)) is not None:
                    del whole.token_ids[self._decoded :]
                    whole.finish_reason, whole.stop_reason, whole.error = "stop", stop, None
                    break
        return len(whole.token_ids) - before

    def _undecoded(self) -> list[int]:
        """The tokens that are not yet text. A stop token becomes text only if the user asks."""
        whole, by_string = self.whole, isinstance(self.whole.stop_reason, str)
        ends_in_stop_token = whole.finish_reason == "stop" and not by_string
        hidden = ends_in_stop_token and not self._params.include_stop_str_in_output
        return whole.token_ids[self._decoded : len(whole.token_ids) - hidden]

    def settle_text(self) -> None:
        if self._text is not None:
            tokens = self._undecoded()
            self._decoded += len(tokens)
            if tokens:
                self._text.add(tokens)
            if self.whole.finished() and (stop := self._text.end()) and not self.whole.error:
                self.whole.finish_reason, self.whole.stop_reason = "stop", stop
            self.whole.text = self._text.text[: self._text.settled]

    @property
    def has_news(self) -> bool:
        whole = self.whole
        return len(whole.token_ids) > self._sent_tokens or whole.finished() != self._sent_end

    def output(self, delta: bool) -> CompletionOutput:
        whole = self.whole
        if not whole.finished():
            self.settle_text()
        tokens, text = (self._sent_tokens, self._sent_text) if delta else (0, 0)
        self._sent_tokens, self._sent_text = len(whole.token_ids), len(whole.text)
        self._sent_end = whole.finished()
        return CompletionOutput(
            whole.index,
            whole.text[text:],
            whole.token_ids[tokens:],
            whole.cumulative_logprob,
            None if whole.logprobs is None else whole.logprobs[tokens:],
            whole.finish_reason,
            whole.stop_reason,
            whole.error,
            dict(whole.plugin_fields),
        )


class Listener(Protocol):
    def on_first_token(self, result: "Result") -> None: ...

    def on_end(self, result: "Result", completion: CompletionOutput) -> None: ...


class Result:
    """One prompt's result, as it grows."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        sequences: Sequence[int],
        tokenizer: Tokenizer | None,
        keywords: Sequence[str],
        listener: Listener,
        detokenizer: Callable[[], Detokenizer] | None = None,
    ) -> None:
        self.request_id, self.prompt, self.params = request_id, prompt, params
        self._keywords, self._listener = keywords, listener
        self._tokenizer = tokenizer if params.detokenize else None
        self._detokenizer = detokenizer if self._tokenizer else None
        self._choices = {sequence: self._choice(index) for index, sequence in enumerate(sequences)}
        self.unfinished = set(sequences)
        self.ended: dict[int, CompletionOutput] = {}  # for the plugins to check, before `settle`
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None] * (prompt.scored_after + 1)
        self._num_cached_tokens: int | None = None
        self._sent_prompt_logprobs = False
        self._only_tokens = False  # whether later updates just add tokens, with nothing to check
        self.metrics = RequestMetrics(time.time(), time.monotonic())
        self.replica = 0
        self.trace_headers: Mapping[str, str] = {}

    def _choice(self, index: int) -> _Choice:
        return _Choice(index, self.params, self._detokenizer() if self._detokenizer else None)

    @property
    def completions(self) -> list[CompletionOutput]:
        return [choice.whole for choice in self._choices.values()]

    def add(self, update: Update) -> bool:
        """Take an update. Return True if it ended a sequence, which the engine may not know."""
        if update.id not in self.unfinished:
            return False
        choice = self._choices[update.id]
        if update.starts_over:
            self._choices[update.id] = self._choice(choice.whole.index)
            if choice.whole.index == 0:
                del self._prompt_logprobs[self.prompt.scored_after + 1 :]
            return False
        if self._only_tokens and not update.finish_reason and not update.logprobs:
            choice.whole.token_ids += update.token_ids
            if (len(choice.whole.token_ids) + update.id) % _TEXT_INTERVAL == 0:
                choice.settle_text()
            return False
        whole, kept = choice.whole, choice.add(update)
        if not self.metrics.first_token_ts and (kept or update.pooled is not None):
            self._note_first_token(update)
            self._only_tokens = not self.params.stop and self.params.prompt_logprobs is None
        for scores in update.prompt_logprobs or ():
            self._prompt_logprobs.append(self._ranked(scores, self.params.prompt_logprobs or 0))
        for scores in update.logprobs[:kept] if update.logprobs else ():
            whole.cumulative_logprob = (whole.cumulative_logprob or 0.0) + scores.logprobs[0]
            if whole.logprobs is not None:
                whole.logprobs.append(self._ranked(scores, self.params.logprobs or 0))
        if whole.finish_reason is None:
            return False
        self.unfinished.remove(update.id)
        choice.settle_text()
        whole.plugin_fields.update(update.result_fields or {})
        self.ended[update.id], self.replica = whole, update.replica or self.replica
        self._note_progress()
        return True

    def _note_first_token(self, update: Update) -> None:
        times, self.replica = self.metrics, update.replica
        times.scheduled_ts, times.first_token_ts = update.scheduled_at, time.monotonic()
        times.first_token_latency = times.first_token_ts - times.queued_ts
        self._num_cached_tokens = update.num_cached_tokens
        self._listener.on_first_token(self)

    def _note_progress(self) -> None:
        times = self.metrics
        times.last_token_ts = times.first_token_ts and time.monotonic()
        times.num_generation_tokens = 0
        for choice in self._choices.values():
            times.num_generation_tokens += len(choice.whole.token_ids)

    def settle(self, sequence: int, checked: CompletionOutput) -> None:
        """Take an ended completion back from the plugins, which may have made it an error."""
        del self.ended[sequence]
        self._choices[sequence].whole = checked
        if checked.error:  # the details may quote the prompt or the answer, so they stay out
            summary = re.split(r":|, which", checked.error, maxsplit=1)[0].rstrip(".")
            logger.error("Request %s failed. %s. Its `error` says more.", self.request_id, summary)
        self._listener.on_end(self, checked)

    def abort(self) -> list[int]:
        """End the sequences that still run, and return their ids."""
        running = sorted(self.unfinished)
        for sequence in running:
            self.add(Update(sequence, [], "abort"))
        return running

    def _ranked(self, scores: Scores, alternatives: int) -> dict[int, Logprob]:
        ranked: dict[int, Logprob] = {}
        ranks = [scores.rank, *range(1, alternatives + 1)]
        for token, logprob, rank in zip(scores.token_ids, scores.logprobs, ranks, strict=False):
            if token not in ranked:
                data = self._tokenizer.token_bytes(token) if self._tokenizer else None
                text = None if data is None else data.decode(errors="replace")
                ranked[token] = Logprob(logprob, rank, text, data)
        return ranked

    def take(self) -> Any:
        """The next RequestOutput to show, by the request's `output_kind`, if there is one."""
        kind, choices = self.params.output_kind, list(self._choices.values())
        if self.unfinished and kind is RequestOutputKind.FINAL_ONLY:
            return None
        news = [choice for choice in choices if choice.has_news]
        if not news or (self._lacks_prompt_logprobs() and not choices[0].whole.finished()):
            return None  # the first choice scores the prompt, and may be behind the others
        if self.unfinished:
            self._note_progress()
        delta = kind is RequestOutputKind.DELTA
        outputs = [choice.output(delta) for choice in (news if delta else choices)]
        if len(outputs) > self.params.n:
            outputs = _best(outputs, self.params.n)
        plugin_fields: dict[str, Any] = {k: getattr(self.params, k) for k in self._keywords}
        return RequestOutput(
            self.request_id,
            self.prompt.text,
            self.prompt.token_ids,
            self._take_prompt_logprobs(delta),
            outputs,
            not self.unfinished,
            self._num_cached_tokens or 0,
            self.params,
            plugin_fields,
            self.metrics,
        )

    def _lacks_prompt_logprobs(self) -> bool:
        wanted = self.params.prompt_logprobs is not None
        return wanted and len(self._prompt_logprobs) < len(self.prompt.token_ids)

    def _take_prompt_logprobs(self, delta: bool) -> list[dict[int, Logprob] | None] | None:
        if self.params.prompt_logprobs is None or self._lacks_prompt_logprobs():
            return None
        sent, self._sent_prompt_logprobs = self._sent_prompt_logprobs, True
        return None if delta and sent else self._prompt_logprobs


def _best(outputs: list[CompletionOutput], n: int) -> list[CompletionOutput]:
    """The `n` most likely completions. Those that failed count as the least likely."""
    ranked = sorted(outputs, key=lambda o: (o.error is not None, -(o.cumulative_logprob or 0)))
    for index, output in enumerate(ranked):
        output.index = index
    return ranked[:n]
