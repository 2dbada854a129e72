"""Drafts by finding a request's last few tokens earlier in its own text."""

import torch
from torch import Tensor

from corellm.layers import upload
from corellm.plugins import DraftRuntime, DraftStep
from corellm_spec_decode._pacing import PacedProposer

_TOKENS_AT_ONCE = 2**22  # bounds the search's temporaries


class NgramProposer(PacedProposer):
    def attach(self, runtime: DraftRuntime) -> None:
        self._tokens, self._lengths = runtime.tokens, runtime.lengths

    def propose(self, step: DraftStep) -> Tensor | None:
        if step.num_drafts == 0:
            return None
        self.note_asked(int(step.sampled.sum()))
        width = int((step.starts + step.counts)[step.sampled].max()) + 1
        sizes = self.config.prompt_lookup_min, self.config.prompt_lookup_max
        every = upload(step.slots[step.sampled], self._tokens.device)
        drafts = [
            look_up(self._tokens[slots, :width], self._lengths[slots], *sizes, step.num_drafts)
            for slots in every.split(max(1, _TOKENS_AT_ONCE // width))
        ]
        return torch.cat(drafts)


def look_up(tokens: Tensor, lengths: Tensor, shortest: int, longest: int, count: int) -> Tensor:
    """Return the `count` tokens that followed each row's ending before, or -1 if it is new.

    The longest match wins, and then the latest. A match close to the end is taken as a repeating
    pattern, and continued.
    """
    width, last = tokens.shape[1], lengths[:, None] - 1
    index = torch.arange(max(width, longest, count), device=tokens.device)
    ending = tokens.gather(1, (last - index[:longest]).clamp_(min=0))  # backwards
    padded = torch.nn.functional.pad(tokens, (longest, 0), value=-2)

    matches = index[:width] < last  # by the position where the earlier occurrence would end
    rank = index[:width].repeat(len(tokens), 1)
    for back in range(longest):
        matches &= padded[:, longest - back : longest - back + width] == ending[:, back, None]
        rank.add_(matches, alpha=width)
    best = rank.amax(dim=1, keepdim=True)
    end = best % width
    following = end + 1 + index[:count] % (last - end).clamp_(min=1)
    drafts = tokens.gather(1, following.clamp_(max=width - 1))
    return drafts.masked_fill_(best < shortest * width, -1)
