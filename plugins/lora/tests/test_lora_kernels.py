"""The kernels and the torch path, against each row's own matrix products in float64."""

import os
import random
from itertools import groupby

import pytest
import torch
from torch import nn

from corellm.layers import ColumnLinear, Embedding, Group, LayerContext, RowLinear
from corellm_lora import _extension, _torch_ops
from corellm_lora._store import Store
from corellm_lora._targets import Update, find_targets

SLOTS, BROKEN = 4, 3  # the last adapter is all NaN
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
ALIGNED, ODD = (1040, (272, 40, 24)), (301, (259, 7, 33))


def layers(inputs, outputs, device, dtype):
    """Those of the second of two ranks, so that each begins in the middle of its matrix."""
    context = LayerContext(torch.device(device), dtype, 16, Group(1, 2))
    fused = ColumnLinear(context, inputs, {f"part{i}": 2 * n for i, n in enumerate(outputs)})
    row = RowLinear(context, 2 * inputs, outputs[0])
    model = nn.ModuleList([fused, row, Embedding(context, 2 * inputs, outputs[0])])
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape).to(device, dtype)
    return model


def random_adapter(targets, slot, max_rank, dtype, draw):
    updates = {}
    for target in targets if slot in (0, BROKEN) else draw.sample(targets, 3):
        outputs, inputs = target.shape
        rank = max_rank if slot in (0, BROKEN) else draw.randint(1, max_rank)
        a = torch.randn(rank, inputs) / (1 if target.is_embedding else inputs**0.5)
        b = torch.randn(outputs, rank) / rank**0.5
        if slot == BROKEN:
            a, b = a * torch.nan, b * torch.nan
        magnitude = (torch.rand(outputs) + 0.5) * target.depth**0.5 if slot % 2 else None
        updates[target.index] = Update(a.to(dtype), b.to(dtype), draw.uniform(0.3, 1), magnitude)
    return updates


def expected(parts, adapters, slots, x, y):
    y = y.double()
    for slot, updates in enumerate(adapters):
        for target in (part for part in parts if part.index in updates):
            update, rows = updates[target.index], slots == slot
            delta = update.scale * update.b.double() @ update.a.double()
            delta = delta[target.outputs, target.inputs]
            inputs = x[rows]
            if target.is_embedding:
                inputs = nn.functional.one_hot(inputs, target.shape[1])[:, target.inputs]
            y[rows, target.columns] += inputs.double() @ delta.T
            if update.magnitude is not None:
                norms = (target.weight.cpu().double() + delta).norm(dim=1)
                y[rows, target.columns] *= update.magnitude[target.outputs] / norms
    return y


def compare(ops, device, dtype, sizes, max_rank, counts):
    draw = random.Random(max_rank)
    torch.manual_seed(max_rank)
    targets = find_targets(layers(*sizes, device, dtype))
    store = Store(targets, SLOTS, max_rank, torch.device(device), dtype)
    store.weights.fill_(torch.nan)  # what an earlier, larger adapter might leave behind
    adapters = [random_adapter(targets, slot, max_rank, dtype, draw) for slot in range(SLOTS)]
    for slot, updates in enumerate(adapters):
        store.put(slot, store.pack(updates))

    for count in counts:
        slots = torch.tensor([0, *draw.choices(range(SLOTS + 1), [9, 4, 2, 1, 3], k=count - 1)])
        groups = ops.group(store, slots.to(device))
        for _, found in groupby(targets, key=lambda target: target.layer):
            parts = list(found)
            y = torch.randn(count, parts[-1].columns.stop).to(dtype)
            x = torch.randn(count, parts[0].depth).to(dtype)
            x[slots == SLOTS] = torch.nan  # as padding rows may be
            if parts[0].is_embedding:
                x = torch.randint(parts[0].shape[1], (count,))
            results = [y.to(device, copy=True) for _ in range(1 if device == "cpu" else 2)]
            for result in results:
                ops.Adapt(store, parts)(x.to(device), result, groups)
            first, again, sound = results[0].cpu(), results[-1].cpu(), slots != BROKEN
            wanted, close = expected(parts, adapters, slots, x, y.clone()), TOLERANCE[dtype]
            torch.testing.assert_close(first[sound].double(), wanted[sound], atol=close, rtol=close)
            assert torch.equal(first[slots == SLOTS], y[slots == SLOTS])
            assert torch.equal(first[sound], again[sound])
            assert first[~sound].isnan().all()


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_the_torch_path_gives_each_row_its_own_adapter(dtype):
    compare(_torch_ops, "cpu", dtype, ODD, 40, [1, 2, 3, 77])


@pytest.mark.parametrize("seed", range(20))
def test_tiles_hold_every_row_once_under_its_own_adapter(seed):
    pytest.importorskip("triton")
    from corellm_lora import _triton_ops

    draw = random.Random(seed)
    slots, count = draw.randint(1, 9), draw.choice([1, 2, 16, 17, 256, 513, 3000])
    adapters = torch.tensor(draw.choices(draw.choices(range(slots + 1), k=6), k=count))
    groups = _triton_ops.group(Store([], slots, 8, torch.device("cpu"), torch.float16), adapters)
    used = groups.rows >= 0
    assert sorted(groups.rows[used].tolist()) == list(range(count))
    owners = groups.slots.repeat_interleave(groups.tiling.rows)
    assert torch.equal(owners[used], adapters[groups.rows[used]])


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU's test covers it")
@pytest.mark.filterwarnings("ignore:invalid value", "ignore:Conversion of an array")
@pytest.mark.parametrize(
    ("dtype", "sizes", "max_rank", "counts"),
    [
        (torch.float16, ALIGNED, 16, [1, 30]),
        (torch.float32, (70, (67, 7, 9)), 40, [21]),
        (torch.float16, (70, (67, 7, 9)), 8, [90]),
    ],
)
def test_the_kernels_are_right_in_the_interpreter(monkeypatch, dtype, sizes, max_rank, counts):
    ops = pytest.importorskip("corellm_lora._triton_ops")
    monkeypatch.setattr(ops, "_FEW_ROWS", 64)  # it is too slow for a step that is really large
    compare(ops, "cpu", dtype, sizes, max_rank, counts)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the GPU's test covers it")
@pytest.mark.filterwarnings("ignore:Conversion of an array")
def test_an_engine_matches_peft_with_interpreted_kernels(start, check, variants, base, monkeypatch):
    ops = pytest.importorskip("corellm_lora._triton_ops")
    monkeypatch.setattr(_extension, "_ops_for", lambda device: ops)
    with start() as llm:
        adapters = [variants["dora everywhere"], base, variants["patterns"]]
        check(llm, adapters, [[1, 2, 3], [4], [5, 271]], max_tokens=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sizes", "max_rank"),
    [(torch.bfloat16, ALIGNED, 16), (torch.float16, ODD, 40), (torch.float32, ALIGNED, 16)],
)
def test_the_kernels_give_each_row_its_own_adapter(dtype, sizes, max_rank):
    from corellm_lora import _triton_ops

    compare(_triton_ops, "cuda", dtype, sizes, max_rank, [1, 3, 16, 255, 513, 4099])
