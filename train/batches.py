"""Which examples each step trains on, and how they are dealt out to ranks and micro-batches.

A step's examples depend only on the seed, the step and the global batch size. All else changes only the speed.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.examples import Examples
from ..model.layout import Packed, pack

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Split:
    """The part of a data set that is trained on, or the part that is evaluated."""

    name: str
    examples: Examples
    indices: Indices


@dataclass(frozen=True)
class Batch:
    """One micro-batch: a flat stream, and the N supervised tokens in it."""

    split: Split
    indices: Indices  # its examples; there may be none
    layout: Packed
    rows: Tensor  # [N] the row of the stream that predicts each target
    targets: Tensor  # [N]
    lengths: Tensor  # the number of targets in each sequence, in order


def make_batch(split: Split, indices: Indices, device: torch.device) -> Batch:
    sequences = [sequence for index in indices for sequence in split.examples[int(index)]]
    # A rank with no examples still runs, on one token with no target: under ZeRO each pass is a collective.
    layout = pack([ids[:-1] for ids, _ in sequences] or [[0]], device)  # the last token predicts nothing
    rows, targets = [torch.arange(0)], [torch.arange(0)]
    for (ids, supervised), span in zip(sequences, layout.spans, strict=False):
        predicting = np.flatnonzero(supervised[1:])
        rows.append(span.rows[predicting])
        targets.append(torch.as_tensor(ids[predicting + 1].astype(np.int64)))
    lengths = torch.tensor([len(part) for part in targets[1:]], dtype=torch.long, device=device)
    return Batch(split, indices, layout, torch.cat(rows).to(device), torch.cat(targets).to(device), lengths)


def balance(indices: Indices, lengths: Indices, parts: int) -> list[Indices]:
    """Deal examples into parts of nearly equal tokens: longest first, each to the part that has the fewest."""
    members: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for index in indices[np.argsort(-lengths[indices].astype(np.int64), kind="stable")]:
        load, part = loads[0]
        members[part].append(index)
        heapq.heapreplace(loads, (load + int(lengths[index]), part))
    # Parts that the ranks run at the same time are neighbours here, so that they wait little for each other.
    return [np.array(members[part], dtype=np.int64) for _, part in sorted(loads, reverse=True)]


@dataclass(frozen=True)
class Dealer:
    """This rank's share of a set of examples. Every rank gets the same number of micro-batches."""

    rank: int
    world_size: int
    device: torch.device
    micro_batch_tokens: int

    def deal(self, split: Split, indices: Indices, micro_batch_size: int) -> Iterator[Batch]:
        lengths = split.examples.lengths
        by_tokens = min(lengths[indices].sum() / self.micro_batch_tokens, len(indices))
        rounds = math.ceil(max(len(indices) / micro_batch_size, by_tokens) / self.world_size)
        for part in balance(indices, lengths, rounds * self.world_size)[self.rank :: self.world_size]:
            yield make_batch(split, part, self.device)


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    epoch: float  # passes over the data once it is done
    indices: Indices  # its examples, on all ranks together
    tokens: int
    supervised_tokens: int


def steps_per_epoch(split: Split, batch_size: int) -> int:
    return math.ceil(len(split.indices) / batch_size)  # a short last window is an update of its own


def plan_steps(split: Split, batch_size: int, seed: int, total_steps: int, done: int = 0) -> Iterator[Step]:
    per_epoch, order = steps_per_epoch(split, batch_size), None
    for number in range(done + 1, total_steps + 1):
        epoch, window = divmod(number - 1, per_epoch)
        if order is None or window == 0:
            # RandomState, unlike Generator, promises the same stream in every release of numpy.
            order = np.random.RandomState([seed, epoch]).permutation(split.indices)
        indices = order[window * batch_size : (window + 1) * batch_size]
        tokens, supervised = split.examples.lengths[indices].sum(), split.examples.supervised_counts[indices].sum()
        yield Step(number, number / per_epoch, indices, int(tokens), int(supervised))
