"""Holds a model's twin, run as the engine would run it, against transformers' eager path."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from corellm_fallback._head import Head
from corellm_fallback._routing import Call
from corellm_fallback._screening import Refusal
from corellm_fallback._skeleton import use_attention
from corellm_fallback._tracing import Trace
from corellm_fallback._twin import TOKENS, Twin, agree

_STEPS = (
    {0: slice(0, 6), 1: slice(0, 4)},
    {1: slice(4, TOKENS), 0: slice(6, TOKENS - 1)},
    {0: slice(TOKENS - 1, TOKENS)},
)
"""Each step's chunks, by text."""
_STRANGER = 2  # a third text, of which only a token at the last position is run
_WAITING = {
    *("item", "tolist", "numpy", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    "tensor",  # a copy from the host
}


def check(twin: Twin, trace: Trace, max_model_len: int) -> str | None:
    """Refuse a model that differs. Return an operation that a CUDA graph cannot hold, if any."""
    use_attention(twin.model, "eager")
    unpadded = torch.ones_like(twin.texts)
    expected = twin.model(input_ids=twin.texts, attention_mask=unpadded, use_cache=False).logits
    watcher = _Watcher()
    if agree(_in_steps(twin, trace, max_model_len - 1, watcher), expected):
        return watcher.waiting
    if agree(_in_steps(twin, trace, 0, watcher), expected):
        raise Refusal("a token's result depends on the length of the longest sequence in its batch")
    raise Refusal(
        "in a trial, texts that were packed together and run in chunks did not match transformers' "
        "eager path. It mixes tokens outside attention, changes attention itself, or does not take "
        "its positions from position_ids"
    )


def _in_steps(twin: Twin, trace: Trace, far: int, watcher: "_Watcher") -> Tensor:
    """The logits of both texts, with a token at position `far` beside them in the first step."""
    cache: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    hidden: dict[int, list[Tensor]] = defaultdict(list)
    for step, chunks in enumerate(_STEPS):
        ids = {text: twin.texts[text, chunk] for text, chunk in chunks.items()}
        positions = [torch.arange(TOKENS)[chunk] for chunk in chunks.values()]
        if step == 0:
            ids[_STRANGER] = twin.texts[0, :1]
            positions.append(torch.tensor([far]))
        counts = {text: len(each) for text, each in ids.items()}
        attend = _Cached(trace, cache, counts)
        inputs = torch.cat([*ids.values()]), torch.cat(positions)
        watcher.tokens = sum(counts.values())
        try:
            with watcher:
                states = twin.run(attend, *inputs).last_hidden_state[0]
        except IndexError as error:  # what the watcher's counting does to a table of positions
            raise Refusal(f"it does not take its positions from position_ids ({error})") from error
        if attend.calls != len(trace.attention):
            raise Refusal("its number of attention calls changes from one pass to the next")
        for text, part in zip(counts, states.split([*counts.values()]), strict=True):
            hidden[text].append(part)
    head = Head(twin.model, trace.output_type)
    logits = head(torch.cat(hidden[0] + hidden[1]), twin.model.get_output_embeddings())
    return logits.unflatten(0, (2, TOKENS))


class _Cached:
    """One step's attention, over the keys and values of earlier steps."""

    def __init__(self, trace: Trace, cache: dict[Any, list], counts: dict[int, int]) -> None:
        self._specs, self._cache, self._counts = trace.attention, cache, counts
        self.calls = 0

    def __call__(self, call: Call) -> Tensor:
        if call.mask is not None:
            raise Refusal("it adds a bias or a mask of its own to its attention")
        self.calls += 1
        parts = (x.split([*self._counts.values()]) for x in (call.query, call.key, call.value))
        mixed = []
        for text, query, key, value in zip(self._counts, *parts, strict=True):
            past = self._cache[text, call.index]
            past.append((key, value))
            keys, values = map(torch.cat, zip(*past, strict=True))
            mixed.append(self._specs[call.index].dense(query, keys, values))
        return torch.cat(mixed)


class _Watcher(TorchFunctionMode):
    """Notes what would wait for a device, and exaggerates any use of a token's place in the batch.

    A model that counts its tokens with `arange` may differ only thousands of tokens in.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tokens = 0
        self.waiting: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        if name in _WAITING or (name == "where" and len(args) == 1 and not kwargs):
            self.waiting = self.waiting or name
        elif name == "__getitem__" and _has_boolean(args[1]):
            self.waiting = self.waiting or "indexing by a mask"
        elif name == "arange" and len(result) == self.tokens > 1:
            return result + 2**20
        return result


def _has_boolean(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)
