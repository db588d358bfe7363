import random

import numpy as np
import pytest
import torch

from llamaloop.data.arrays import Examples
from llamaloop.data.chat import Encoded
from llamaloop.data.report import Report
from llamaloop.train.batches import Dealer, Split, plan_steps


def split_of(lengths):
    examples = Examples.collect(([Encoded([index] * n, [True] * n)] for index, n in enumerate(lengths)), Report(4096))
    return Split("train", examples, np.arange(len(lengths)))


@pytest.mark.parametrize("seed", range(25))
def test_ranks_get_equal_calls_near_equal_tokens_and_each_example_once(seed):
    rng = random.Random(seed)
    lengths, world_size = [rng.randint(2, 300) for _ in range(rng.randint(1, 30))], rng.randint(1, 4)
    split, size, budget = split_of(lengths), rng.randint(1, 8), rng.choice([200, 10_000])
    dealers = [Dealer(rank, world_size, torch.device("cpu"), budget) for rank in range(world_size)]
    dealt = [list(dealer.deal(split, split.indices, size)) for dealer in dealers]
    assert len({len(batches) for batches in dealt}) == 1
    batches = [batch for batches in dealt for batch in batches]
    assert sorted(index for batch in batches for index in batch.indices) == list(range(len(lengths)))
    assert sum(len(batch.targets) for batch in batches) == sum(lengths) - len(lengths)
    loads = [split.examples.lengths[batch.indices].sum() for batch in batches]
    assert max(loads) - min(loads) <= max(lengths) and max(loads) <= budget + max(lengths)


def test_each_epoch_is_a_new_order_and_a_step_does_not_depend_on_where_the_plan_starts():
    split = split_of([3] * 10)
    steps = [step.indices.tolist() for step in plan_steps(split, 4, seed=0, total_steps=6)]
    assert [len(step) for step in steps] == [4, 4, 2] * 2
    first, second = ([index for step in epoch for index in step] for epoch in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert [step.indices.tolist() for step in plan_steps(split, 4, seed=0, total_steps=6, done=4)] == steps[4:]
