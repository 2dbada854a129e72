"""From logits to tokens, on rank 0. Nothing here waits for the device."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from corellm.core.execution.model_runner import Forward
from corellm.core.readout import logprobs, processors
from corellm.core.scheduling.request import Plan, Request
from corellm.core.settings import Settings
from corellm.core.step import Needs
from corellm.kernels import kernels_for
from corellm.kernels.batch import upload
from corellm.kernels.sampling import GREEDY, Draws, RowScores, is_penalized
from corellm.plugins import LogitsProcessor, Rows
from corellm.plugins.discovery import blame
from corellm.plugins.protocols import fail_requests, write_back

_COLDEST = 1e-30  # a lower temperature is greedy for every purpose, and would underflow

GRAPH_ALTERNATIVES = 20  # the most logprobs that a row can get from a CUDA graph


class Sampler:
    def __init__(
        self,
        settings: Settings,
        tokens: Tensor,
        plugins: dict[str, LogitsProcessor],
        unknown_ids: Sequence[int],
    ) -> None:
        """`unknown_ids`, in order, are those that the tokenizer lacks, and are never sampled."""
        self._device, self.vocab_size = settings.device, settings.vocab_size
        self._kernels = kernels_for(settings.device, settings.dtype)
        self._tokens, self._scores_processed = tokens, settings.processed_logprobs
        # The last slot is for padding.
        self.options = np.full(settings.max_num_seqs + 1, GREEDY)
        self._on_device = upload(self._as_table(), self._device)
        self._has_processors = np.zeros(len(self.options), bool)
        # Masks come last, so that no bias or function can bring a banned token back.
        self._processors: dict[str, LogitsProcessor] = {
            "corellm.bias": processors.LogitBias(),
            "corellm.functions": processors.Functions(),
            "corellm.allowed": processors.AllowedTokens(),
            "corellm.banned": processors.BannedTokens(),
            **plugins,
        }
        for name, processor in self._processors.items():
            processor._plugin = name
        # Most unknown ids pad the vocabulary's end, so kernels look only below `_known`.
        # Any others are holes among the known ids, and are masked.
        unknown = np.array(unknown_ids, np.int64)
        in_tail = unknown == np.arange(self.vocab_size - len(unknown), self.vocab_size)
        self._known = self.vocab_size - int(in_tail.sum())
        self._holes = upload(unknown[~in_tail], self._device) if not in_tail.all() else None

    def prepare(self, request: Request) -> None:
        for name, processor in self._processors.items():
            with blame(name, ValueError):
                if processor.wants(request):
                    request.processors.append(name)

    def admit(self, plan: Plan) -> None:
        for request, (slot, *_) in zip(plan.admitted, plan.step.admitted, strict=True):
            params, new, prompt = request.params, request.new, request.num_prompt_tokens
            heat = params.temperature if params.temperature > _COLDEST else 0
            self._has_processors[slot] = bool(request.processors)
            self.options[slot] = (
                heat,
                params.top_p,
                -math.log(params.min_p) * heat if heat and params.min_p else math.inf,
                params.top_k if heat and 0 < params.top_k < self.vocab_size else 0,
                new.seed,
                params.repetition_penalty,
                params.presence_penalty,
                params.frequency_penalty,
                prompt if "embeds" in new.inputs else 0,
                prompt,
                -1 if new.logprobs is None else min(new.logprobs, self.vocab_size),
            )
        self._on_device.copy_(upload(self._as_table(), self._device))
        # Logprobs are the model's own, so they need a copy of any logits that are changed.
        options, penalized = self.options, is_penalized(self.options)
        scored, is_changed = options["logprobs"] >= 0, penalized | (self._holes is not None)
        is_changed |= self._scores_processed
        eager = self._has_processors | (options["logprobs"] > GRAPH_ALTERNATIVES)
        self._needs = np.where(eager | (scored & is_changed), Needs.HOST, scored | penalized)

    def _as_table(self) -> np.ndarray:
        return self.options.view(np.int32).reshape(len(self.options), -1)

    def needs(self, slots: np.ndarray) -> Needs:
        return Needs(self._needs[slots].max())

    def sample_on_device(self, logits: Tensor, rows: Forward, extras: bool) -> list[Tensor]:
        """Return the tokens, and with `extras` any rows' scores. A CUDA graph can capture this."""
        draws = Draws(self._on_device, rows.slots, rows.positions)
        if not extras:
            return [self._pick(logits, draws)]
        self._kernels.penalize(logits, draws, self._tokens)
        tokens, wanted = self._pick(logits, draws), self._on_device[rows.slots, -1]
        return [tokens, *self._kernels.score(logits, tokens, GRAPH_ALTERNATIVES, wanted)]

    def sample(
        self, plan: Plan, logits: Tensor, rows: Forward
    ) -> tuple[Tensor, list[RowScores], KeyboardInterrupt | None]:
        """Return a token for each row, the scores of the rows that want them, and any Ctrl-C."""
        options = self.options[np.repeat(plan.step.slots, plan.step.samples)]
        draws, interrupt = Draws(self._on_device, rows.slots, rows.positions), None
        if len(scored := np.flatnonzero(options["logprobs"] >= 0)):
            index = upload(scored, self._device)
            if not self._scores_processed:
                raw = logits[index]
        if wanted := self._rows_by_processor(plan):
            logits[:, self._known :] = -torch.inf
            self._mask_holes(logits)
        try:
            self._process("apply_early", logits, wanted)
            if is_penalized(options).any():
                self._kernels.penalize(logits, draws, self._tokens)
            self._process("apply", logits, wanted)
        except KeyboardInterrupt as caught:  # The other ranks are waiting for these tokens.
            interrupt = caught
        tokens, most = self._pick(logits, draws), int(options["logprobs"].max())
        if len(scored) and self._scores_processed:
            logits[:, self._known :] = -torch.inf
            raw = logprobs.as_sampled(logits[index], tokens[index], options[scored])
        scores = logprobs.score(self._kernels, raw, tokens[index], most) if len(scored) else []
        return tokens, scores, interrupt

    def draw(self, logits: Tensor, slots: np.ndarray, positions: Tensor) -> Tensor:
        """Sample rows for `slots` with their noise, but with no penalties and no processors."""
        draws = Draws(self._on_device, upload(slots, self._device), positions.contiguous())
        return self._pick(logits, draws)

    def _pick(self, logits: Tensor, draws: Draws) -> Tensor:
        self._mask_holes(logits)
        return self._kernels.sample(logits, draws, self._known)

    def _mask_holes(self, logits: Tensor) -> None:
        if self._holes is not None:
            logits.index_fill_(1, self._holes, -torch.inf)

    def _rows_by_processor(self, plan: Plan) -> dict[str, list[Rows]]:
        wanted: dict[str, list[Rows]] = defaultdict(list)
        samples = plan.step.samples
        rows = np.flatnonzero(self._has_processors[plan.step.slots] & (samples > 0))
        firsts = samples.cumsum() - samples
        for row, first, count in np.stack([rows, firsts[rows], samples[rows]], axis=1).tolist():
            request = plan.requests[row]
            if not request.finish_reason and not request.error:
                drafts = plan.drafts(row, count) if count > 1 else []
                for name in request.processors:
                    wanted[name].append(Rows(request, request.states.get(name), first, drafts))
        return wanted

    def _process(self, method: str, logits: Tensor, wanted: dict[str, list[Rows]]) -> None:
        for name in filter(wanted.__contains__, self._processors) if wanted else ():
            try:
                result = getattr(self._processors[name], method)(logits, rows := wanted[name])
                for one in () if result is None or result is logits else rows:
                    own = slice(one.first, one.first + one.count)
                    write_back(logits[own], result[own])
            except Exception as error:
                fail_requests([one.request for one in wanted[name]], name, error)

    def warm_up(self) -> None:
        """Compile the sampling kernels, so that no request waits for that."""
        logits = torch.zeros(1, self.vocab_size, dtype=torch.float32, device=self._device)
        zero = logits.new_zeros(1, dtype=torch.int64)
        self.sample_on_device(logits, Forward(logits, zero, zero), extras=True)
