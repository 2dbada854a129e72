"""Builds the masks of one step, for all guided requests at once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corellm.plugins import Rows
from corellm_guided import _pace
from corellm_guided._allowance import Allowance
from corellm_guided._apply import apply_masks
from corellm_guided._backends import Backend, Matcher
from corellm_guided._closing.budget import CLOSING
from corellm_guided._commas import Commas, Ending
from corellm_guided._guide import Guide
from corellm_guided._lead_in import adjust_before_answer, adjust_in_thought
from corellm_guided._native.watchdog import Watch
from corellm_guided._options import advice
from corellm_guided._thinking import Phase
from corellm_guided._vocabulary import Mask, Vocabulary, allows

_Rows = slice | list[int]


class RowMasks(NamedTuple):
    """One request's masks for a step: that of its next token, and one behind each legal draft."""

    masks: Mask
    endings: list[Ending]


class Masker:
    def __init__(self, vocabulary: Vocabulary, timeout: float) -> None:
        self._vocabulary, self.timeout = vocabulary, timeout
        self._only_end = vocabulary.mask([vocabulary.end])
        self._commas = Commas(vocabulary)

    def apply(self, logits: Tensor, rows: Sequence[Rows], finished: Mapping[int, RowMasks]) -> None:
        """Mask the logits. `finished` holds the masks that workers computed, by request id."""
        shape = (len(rows) + sum([len(one.drafts) for one in rows]), self._vocabulary.words)
        # torch lends pinned memory again only once its copy has run, so steps cannot race on it.
        buffer = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=logits.is_cuda)
        inline = [one for one in rows if one.request.id not in finished] if finished else rows
        with Watch(_pace.LOOP_SECONDS, _pace.TOO_SLOW_FOR_LOOP):
            targets, endings = self._build(inline, buffer.numpy(), on_loop=True)
        for one in rows if finished else ():
            if (done := finished.get(one.request.id)) is not None:
                count = min(one.count, len(done.masks))
                buffer.numpy()[len(targets) : len(targets) + count] = done.masks[:count]
                targets += range(one.first, one.first + count)
                endings += [
                    e._replace(row=one.first + e.row) for e in done.endings if e.row < count
                ]
        if endings:
            self._commas.favour(logits, endings)
        if targets:
            apply_masks(logits, buffer[: len(targets)], targets, self._vocabulary.end)

    def compute(self, one: Rows) -> RowMasks:
        """The masks of one request, whose `first` is 0. Any thread may call this."""
        masks = np.empty((one.count, self._vocabulary.words), np.int32)
        targets, endings = self._build([one], masks, on_loop=False)
        return RowMasks(masks[: len(targets)], endings)

    def _build(
        self, rows: Sequence[Rows], buffer: Mask, on_loop: bool
    ) -> tuple[list[int], list[Ending]]:
        """Write masks to `buffer`. Return the row of the logits for each, and the endings."""
        drafted = [one for one in rows if one.drafts]
        targets: list[int] = []
        endings: list[Ending] = []
        live, depth = self._catch_up(rows, on_loop), 0
        while live:
            masks = buffer[len(targets) : len(targets) + len(live)]
            endings += self._fill(live, depth, masks, on_loop)
            endings += self._commas.endings(live, depth, masks)
            targets += [one.first + depth for one in live]
            # A draft that its mask forbids is never sampled, so nobody reads the rows behind it.
            live = [
                one
                for row, one in enumerate(live if drafted else ())
                if depth < len(one.drafts) and self._try_draft(one, depth, masks[row])
            ]
            depth += 1
        for one in drafted:
            if not one.state.is_closed:
                one.state.drop_drafts()
        return targets, endings

    def _try_draft(self, one: Rows, depth: int, mask: Mask) -> bool:
        token = one.drafts[depth]
        legal = 0 <= token < self._vocabulary.end and allows(mask, token)
        return legal and not one.state.is_closed and one.state.take_draft(token)

    def _catch_up(self, rows: Sequence[Rows], on_loop: bool) -> Sequence[Rows]:
        """Give each guide the tokens that were committed since its last step."""
        # By backend, the rows with one more token of the answer, and their jobs.
        usual: dict[Backend, tuple[list[Rows], list[tuple[Matcher, int]]]] = {}
        lost, answer, backend = [], Phase.ANSWER, None
        for one in rows:
            guide: Guide = one.state
            tokens = one.request.token_ids
            seen = guide.seen
            guide.seen = count = len(tokens)
            if seen + 1 == count and guide.phase is answer and tokens[seen] not in guide.ends:
                if guide.backend is not backend:
                    batch, jobs = usual.setdefault(backend := guide.backend, ([], []))
                batch.append(one)
                jobs.append((guide.matcher, tokens[seen]))
            elif seen < count and not all(map(guide.take, tokens[seen:])):
                lost.append(one)
        for backend, (batch, jobs) in usual.items():
            started = _pace.now()
            accepted = backend.accept_each(jobs)
            if on_loop:
                _note_time(started, (one.state for one in batch))
            if not all(accepted):
                lost += [one for one, ok in zip(batch, accepted, strict=True) if not ok]
        for one in lost:
            reason = one.state.backend.failure(one.state.matcher) or "something lifted its mask"
            one.request.fail(f"The constraint cannot take the last token: {reason}.")
        failed = {one.request.id for one in lost}
        return [one for one in rows if one.request.id not in failed] if lost else rows

    def _fill(self, live: Sequence[Rows], depth: int, masks: Mask, on_loop: bool) -> list[Ending]:
        """Write the mask of each request's row `depth`. Return the endings of thoughts."""
        jobs: dict[Backend, list[tuple[Matcher, int]]] = defaultdict(list)
        unusual, answer = [], Phase.ANSWER
        guides: list[Guide] = [one.state for one in live]
        for row, guide in enumerate(guides):
            if guide.phase is not answer or guide.budget is not None:
                unusual.append(row)
                if guide.phase is Phase.THOUGHT or guide.phase is Phase.ENDED:
                    masks[row] = self._only_end if guide.phase is Phase.ENDED else ~self._only_end
                    continue
            jobs[guide.backend].append((guide.matcher, row))
        for backend, batch in jobs.items():
            started = _pace.now()
            backend.fill(batch, masks)
            if on_loop:
                _note_time(started, (guides[row] for _, row in batch))

        end = self._vocabulary.end
        complete = (masks[:, end >> 5] >> (end & 31) & 1).astype(np.uint32)
        for ends, members in _by_ends(guides).items():
            _set_bits(masks, members, ends, complete)
        endings: list[Ending] = []
        for row in unusual:
            try:
                endings += self._adjust(live[row], depth, masks[row], on_loop)
            except Exception as error:
                live[row].request.fail(f"Guided decoding failed: {type(error).__name__}: {error}")
        for row in np.flatnonzero(complete).tolist():
            self._check_complete(live[row], depth, masks[row])
        return endings

    def _adjust(self, one: Rows, depth: int, mask: Mask, on_loop: bool) -> list[Ending]:
        """Apply the rules of thinking, and of the token budget."""
        guide: Guide = one.state
        request, thinking = one.request, guide.thinking
        if guide.phase is Phase.ENDED:
            return []
        position = len(request.token_ids) - request.num_prompt_tokens + depth
        closer = None
        if thinking is not None and guide.phase is Phase.THOUGHT:
            closer = adjust_in_thought(guide, thinking, position, mask)
        elif thinking is not None and guide.phase is not Phase.ANSWER:
            adjust_before_answer(guide, thinking, mask)
        if guide.budget is not None:
            last = one.drafts[depth - 1] if depth else request.token_ids[-1]
            started = _pace.now()
            with self._closing_allowance(guide, on_loop):
                guide.budget.restrict(guide.phase, guide.partial, position, last, mask)
            if on_loop:
                _pace.Pace.note_delay([guide.pace], _pace.now() - started)
                guide.plan_next_mask()
            guide.report(request)
        return [] if closer is None else [Ending(one.first + depth, closer, e) for e in guide.ends]

    def _closing_allowance(self, guide: Guide, on_loop: bool) -> Allowance:
        seconds = _pace.LOOP_SECONDS if on_loop else self.timeout
        reason = "Other requests were waiting for it" if on_loop else advice("mask_timeout")
        too_slow = f"{CLOSING} took over {seconds} s for one token. {reason}."
        return Allowance(CLOSING, seconds, too_slow, lambda: guide.is_closed, on_loop)

    def _check_complete(self, one: Rows, depth: int, mask: Mask) -> None:
        guide: Guide = one.state
        request = one.request
        if failure := guide.backend.failure(guide.matcher):
            request.fail(f"The {guide.backend.name} backend gave up on the constraint: {failure}.")
        produced, wanted = len(request.token_ids) - request.num_prompt_tokens, request.params
        if depth == 0 and produced < wanted.min_tokens:
            stops = [token for token in request.stop_token_ids if token in guide.ends]
            if not (mask & ~self._vocabulary.mask([*stops, self._vocabulary.end])).any():
                request.fail(
                    f"The constraint allows no more text after {produced} tokens, "
                    f"but min_tokens is {wanted.min_tokens}."
                )


def _note_time(started: float, guides: Iterable[Guide]) -> None:
    """If a backend's call was slow, blame the guides that it computed something for."""
    if (seconds := _pace.now() - started) > _pace.SLOW_SECONDS:
        paces = [guide.pace for guide in guides if guide.backend.has_computed(guide.matcher)]
        _pace.Pace.note_delay(paces, seconds)


def _by_ends(guides: list[Guide]) -> Mapping[frozenset[int], _Rows]:
    ends = [guide.ends for guide in guides]
    if ends.count(ends[0]) == len(ends):
        return {ends[0]: slice(None)}
    rows = defaultdict(list)
    for row, tokens in enumerate(ends):
        rows[tokens].append(row)
    return rows


def _set_bits(masks: Mask, rows: _Rows, tokens: frozenset[int], values: np.ndarray) -> None:
    """Make the bits of `tokens`, in each of `rows`, equal to that row's value."""
    words, chosen = masks.view(np.uint32), values[rows]
    for token in tokens:
        word, bit = token >> 5, np.uint32(token & 31)
        words[rows, word] = words[rows, word] & ~(np.uint32(1) << bit) | chosen << bit
