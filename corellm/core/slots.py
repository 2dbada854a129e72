"""The running requests' state on the device, so that a step needs no word from the one before."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from corellm.core.plan import Work
from corellm.core.request import as_int32
from corellm.core.settings import Settings
from corellm.kernels.batch import NULL_BLOCK, upload
from corellm.kernels.tiles import offsets_within


class Slots:
    """Row i is slot i. The last row is the padding slot, whose table holds only the null block."""

    def __init__(self, settings: Settings) -> None:
        self.padding_slot = settings.max_num_seqs
        self.block_size = settings.block_size
        self._device = device = settings.device
        rows = settings.max_num_seqs + 1
        width = settings.max_model_len + 2 * settings.max_drafts + 2  # drafts may pass the limit
        self.tokens = torch.zeros(rows, width, dtype=torch.int32, device=device)
        self.lengths = torch.full([rows], width, dtype=torch.int64, device=device)
        self.pair_starts = torch.full_like(self.lengths, width)
        self.host_table = np.full([rows, -(-width // self.block_size)], NULL_BLOCK, np.int32)
        self.block_table = upload(self.host_table, device)

    def update(self, work: Work) -> None:
        """Take in the step's new owners and new blocks."""
        if work.admitted:
            slots, prompts = zip(*work.admitted, strict=True)
            self.host_table[list(slots)] = NULL_BLOCK
            sizes = np.array([slots, [len(prompt) for prompt in prompts]])
            owners, lengths = upload(sizes, self._device)
            self.lengths[owners] = lengths
            self.block_table.index_fill_(0, owners, NULL_BLOCK)
            rows = torch.repeat_interleave(lengths, output_size=int(sizes[1].sum()))
            columns = torch.arange(len(rows), device=self._device)
            columns -= (lengths.cumsum(0) - lengths)[rows]
            self.tokens[owners[rows], columns] = upload(np.concatenate(prompts), self._device)
        if work.pair_starts:
            owners, starts = upload(np.array([work.slots, work.pair_starts]), self._device)
            self.pair_starts[owners] = starts
        if work.new_blocks:
            slots, firsts, runs = zip(*work.new_blocks, strict=True)
            counts, blocks = np.array([len(run) for run in runs]), [*chain.from_iterable(runs)]
            indices = np.repeat(firsts, counts) + offsets_within(counts)
            entries = np.array([np.repeat(slots, counts), indices, as_int32(blocks)], np.int32)
            self.host_table[entries[0], entries[1]] = entries[2]
            slot, index, block = upload(entries, self._device)
            self.block_table[slot, index] = block
        if work.foreseen:
            drafts = [
                (work.slots[row], place, token)
                for row, tokens in work.foreseen.items()
                for place, token in enumerate(tokens)
            ]
            slot, place, token = upload(np.array(drafts), self._device).T
            self.tokens[slot, self.lengths[slot] + place] = token.int()

    def accept(
        self, slots: Tensor, positions: Tensor, sampled: Tensor, samples: np.ndarray
    ) -> None:
        """Append each request's samples for as long as its drafts foretold them, and one more.

        `slots`, `positions` and `sampled` have one entry for each row of the logits.
        """
        following = positions + 1
        if samples.max() == 1:
            self.lengths[slots] = following + 1
        else:
            continues = np.ones(len(sampled), bool)
            continues[np.cumsum(samples[samples > 0]) - 1] = False
            foretold = (self.tokens[slots, following] == sampled) & (sampled >= 0)
            foretold &= upload(continues, self._device)
            ends = (following + 1).masked_fill_(foretold, self.tokens.shape[1])
            self.lengths.scatter_reduce_(0, slots, ends, "amin", include_self=False)
        self.tokens[slots, following] = sampled.int()

    def store_drafts(self, slots: Tensor, drafts: Tensor) -> None:
        """Put [requests, count] drafts behind their requests' tokens."""
        columns = self.lengths[slots, None] + torch.arange(drafts.shape[1], device=self._device)
        self.tokens[slots[:, None], columns] = drafts.int()
