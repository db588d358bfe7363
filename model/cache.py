"""The KV cache: one lane for each prompt, holding a tree of the tokens that follow it.

    slot        0 1 2 3 4 5 6
    token       A B C x p y q
    sample 1    0 1 2 3   5        A B C x y
    sample 2    0 1 2   4   6      A B C p q

A sequence is a trail: the slots of its tokens, in order. A token attends to its lane through a mask of its own trail.
So samples and beams store and read their prompt once, and a beam that forks or dies moves no keys or values.
Shapes: T tokens, N lanes, W most tokens in one lane, L slots, H query heads, G key-value heads, d head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from .layout import Packed, pack
from .llama import Llama


@dataclass(eq=False)
class Lane:
    index: int  # changes when the lane moves up to close a gap


class Trail(NamedTuple):
    lane: Lane
    slots: NDArray[np.int64]


class KVCache:
    """Runs a model on new tokens only. It keeps what the trails last given to `extend` reach, and forgets the rest."""

    def __init__(self, model: Llama) -> None:
        self.model, config = model, model.config
        self.lanes: list[Lane] = []
        shape = (config.num_hidden_layers, 2, 0, config.num_key_value_heads, 0, config.head_dim)
        self.store = model.embed_tokens.weight.new_zeros(shape)  # [layers, keys and values, N, G, L, d]
        self.length = 0  # no lane uses a slot past this

    def prefill(self, prompts: Sequence[Sequence[int]], room: int = 0) -> tuple[Tensor, list[Trail]]:
        """Give each prompt a new lane, with `room` slots to grow. Returns each one's last hidden state and trail."""
        lanes = [Lane(len(self.lanes) + offset) for offset in range(len(prompts))]
        trails = [Trail(lane, np.arange(len(prompt))) for lane, prompt in zip(lanes, prompts, strict=True)]
        longest = max(map(len, prompts))
        self._reserve(len(self.lanes) + len(lanes), max(self.length, longest + room))
        self.lanes, self.length = self.lanes + lanes, max(self.length, longest)
        packed = pack(prompts, self.store.device)
        hidden = self.model.hidden_states(packed.tokens, _Prefill(self.store, packed, trails))
        return hidden[[int(span.rows[-1]) for span in packed.spans]], trails

    def extend(self, trails: Sequence[Trail], tokens: Sequence[Sequence[int]]) -> tuple[Tensor, list[Trail]]:
        """Add tokens to each trail. Returns the hidden state of each one's last token, and the longer trails."""
        self.keep(trails)
        free = np.ones((len(self.lanes), self.length + sum(map(len, tokens))), dtype=bool)
        for lane, slots in trails:
            free[lane.index, slots] = False
        longer, of_each_token = [], []
        for (lane, slots), ids in zip(trails, tokens, strict=True):
            taken = np.flatnonzero(free[lane.index])[: len(ids)]
            free[lane.index, taken] = False
            longer.append(Trail(lane, np.concatenate([slots, taken])))
            of_each_token += [Trail(lane, longer[-1].slots[: len(slots) + count + 1]) for count in range(len(ids))]
        length = int(np.flatnonzero(~free.all(0))[-1]) + 1
        self._reserve(len(self.lanes), length)
        self.length = length

        stream = torch.tensor([token for ids in tokens for token in ids], device=self.store.device)
        hidden = self.model.hidden_states(stream, _Step(self, of_each_token))
        return hidden[np.cumsum([len(ids) for ids in tokens]) - 1], longer

    def keep(self, trails: Sequence[Trail]) -> None:
        """Free the lanes that none of these trails is in. The last lane fills each gap, so attention meets no gaps."""
        wanted = {trail.lane for trail in trails}
        for lane in [lane for lane in reversed(self.lanes) if lane not in wanted]:
            if (last := self.lanes.pop()) is not lane:
                used = self.store[..., : self.length, :]
                used[:, :, lane.index] = used[:, :, last.index]
                self.lanes[lane.index], last.index = last, lane.index
        self.length = self.length if self.lanes else 0

    def _reserve(self, lanes: int, slots: int) -> None:
        """Grow by a share of the size, so that it is rare. Zeros, because a masked NaN would still spread."""
        old = self.store
        layers, _, old_lanes, heads, old_slots, head_dim = old.shape
        if lanes > old_lanes or slots > old_slots:
            store = old.new_zeros(layers, 2, lanes + lanes // 4, heads, slots + slots // 4, head_dim)
            used = np.s_[:, :, : len(self.lanes), :, : self.length]
            store[used] = old[used]
            self.store = store


class _Writer:
    """Puts a pass's keys and values into the store: its tokens go to these slots of these lanes, in order."""

    def __init__(self, store: Tensor, places: list[Trail]) -> None:
        heads, capacity = store.shape[3:5]
        self.flat = store.flatten(2, 4).flatten(0, 1).unbind()  # keys, values, keys, …, each [N · G · L, d]
        first_head = np.concatenate([lane.index * heads * capacity + slots for lane, slots in places])
        self.cells = torch.from_numpy((first_head[:, None] + np.arange(heads) * capacity).ravel()).to(store.device)

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        self.flat[2 * layer].index_copy_(0, self.cells, k.flatten(0, 1))
        self.flat[2 * layer + 1].index_copy_(0, self.cells, v.flatten(0, 1))


class _Prefill(_Writer):
    """The layout of whole prompts: attention as in training, with the keys and values saved on the way."""

    def __init__(self, store: Tensor, packed: Packed, trails: list[Trail]) -> None:
        super().__init__(store, trails)
        self.packed, self.positions = packed, packed.positions
        self.rows = torch.cat([span.rows for span in packed.spans]).to(store.device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        self.write(layer, k.index_select(0, self.rows), v.index_select(0, self.rows))
        return self.packed.attend(layer, q, k, v, window)


class _Step(_Writer):
    """The layout of tokens that follow cached ones. Each trail ends in its token's own slot."""

    def __init__(self, cache: KVCache, trails: list[Trail]) -> None:
        store, config, lanes, length = cache.store, cache.model.config, len(cache.lanes), cache.length
        super().__init__(store, [Trail(lane, slots[-1:]) for lane, slots in trails])
        self.positions = torch.tensor([len(slots) - 1 for _, slots in trails], device=store.device)
        self.cached = store[:, :, :lanes, :, :length].flatten(0, 1).unbind()  # each [N, G, L, d]

        # An [N, W] grid of the tokens. A lane with fewer than W repeats its last, so no query is left with no keys.
        by_lane: list[list[int]] = [[] for _ in range(lanes)]
        for token, (lane, _) in enumerate(trails):
            by_lane[lane.index].append(token)
        width = max(map(len, by_lane))
        grid = np.array([own + own[-1:] * (width - len(own)) for own in by_lane])

        # The query heads that share a key head become extra rows, so that each key is read once.
        heads = np.arange(config.num_attention_heads).reshape(config.num_key_value_heads, 1, -1)  # [G, 1, H/G]
        order = grid[:, None, :, None] * heads.size + heads  # [N, G, W, H/G]: the rows of q, seen as [T · H, d]
        back = np.unique(order, return_index=True)[1]  # where each of those rows first occurs
        self.shape = (lanes, config.num_key_value_heads, -1, config.head_dim)
        in_order = np.array_equal(order.ravel(), np.arange(len(trails) * heads.size))
        self.reorder = None if in_order else [torch.from_numpy(x.ravel()).to(store.device) for x in (order, back)]

        self.masks = {}
        for window in set(config.windows):
            mask = np.full((len(trails), length), -np.inf, dtype=np.float32)
            for token, (_, slots) in enumerate(trails):
                mask[token, slots[-window:] if window else slots] = 0
            on_grid = torch.from_numpy(mask[grid]).to(store.device, store.dtype)
            self.masks[window] = on_grid.repeat_interleave(heads.shape[-1], 1)[:, None]  # [N, 1, W · H/G, L]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        self.write(layer, k, v)
        queries = q.flatten(0, 1).index_select(0, self.reorder[0]) if self.reorder else q
        keys, values = self.cached[2 * layer : 2 * layer + 2]
        mixed = F.scaled_dot_product_attention(queries.reshape(self.shape), keys, values, self.masks[window])
        return (mixed.flatten(0, 2).index_select(0, self.reorder[1]) if self.reorder else mixed).reshape(q.shape)
