"""The decoding loop: each step runs the model on the new tokens, and lets every search choose its next.

`Engine` steps a batch that prompts join and leave. `Conversation` steps one streamed answer, on a cache that it keeps.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, takewhile
from operator import eq

import torch
from torch import Tensor

from ..model.cache import KVCache, Trail
from ..model.llama import Llama
from .propose import Row, propose
from .search import Search

_SEARCHES_PER_LANE = 8  # each reads the whole lane, the others' tokens too, so many would cost more than a copy
_PREFILL_TOKENS = 4096  # admitted in one step, which bounds the activations
_RESERVED_SLOTS = 1024  # set aside at once for a lane's answers; past that, the cache grows as needed
_CHUNK_TOKENS = 256  # of a conversation's new tokens in one pass, which bounds the mask


class Conversation:
    """A cache that outlives a call, so that the next prompt is read only from where it differs from the last."""

    def __init__(self, model: Llama) -> None:
        self.cache = KVCache(model)
        self.token_ids: list[int] = []  # what the trail holds
        self.trail: Trail | None = None

    def read(self, prompt: list[int]) -> tuple[Tensor, Trail]:
        """The hidden state of the prompt's last token, and the prompt's trail."""
        known, trail = sum(takewhile(bool, map(eq, self.token_ids, prompt[:-1]))), self.trail
        self.token_ids, self.trail = [], None  # Ctrl-C may come while the cache is half written
        if trail is None or known <= len(prompt) // 4:
            self.cache.keep([])
            hidden, (trail,) = self.cache.prefill([prompt], _RESERVED_SLOTS)
            return hidden, trail
        trail = trail._replace(slots=trail.slots[:known])
        for start in range(known, len(prompt), _CHUNK_TOKENS):
            hidden, (trail,) = self.cache.extend([trail], [prompt[start : start + _CHUNK_TOKENS]])
        return hidden, trail

    @torch.inference_mode()
    def step(self, search: Search) -> None:
        """Advance a search that has a single hypothesis."""
        (hypothesis,) = search.live
        token_ids = [*search.request.prompt, *hypothesis.tokens]
        hidden, trail = self.read(token_ids)
        self.token_ids, self.trail = token_ids, trail
        _choose(self.cache.model, hidden, [search])


class Engine:
    """Continuous batching: a search leaves the batch when it is over, and the next in line takes its place."""

    def __init__(self, model: Llama, searches: Iterable[Search], max_rows: int, max_slots: int) -> None:
        self.cache, self.max_rows, self.max_slots = KVCache(model), max_rows, max_slots
        self.waiting = _sharing_a_lane(searches, min(_SEARCHES_PER_LANE, max_rows))
        self.next_in_line = next(self.waiting, None)
        self.running: list[list[Search]] = []  # by lane

    @torch.inference_mode()
    def step(self) -> None:
        self.running = [live for lane in self.running if (live := [search for search in lane if search.live])]
        hidden = self._continue() + self._start(self._admit())
        _choose(self.cache.model, torch.cat(hidden), [search for lane in self.running for search in lane])

    def _continue(self) -> list[Tensor]:
        """Feed the model the token that each live hypothesis took last."""
        hypotheses = [hypothesis for lane in self.running for search in lane for hypothesis in search.live]
        if not hypotheses:
            self.cache.keep([])
            return []
        trails = [hypothesis.trail for hypothesis in hypotheses if hypothesis.trail]
        hidden, trails = self.cache.extend(trails, [hypothesis.tokens[-1:] for hypothesis in hypotheses])
        for hypothesis, trail in zip(hypotheses, trails, strict=True):
            hypothesis.trail = trail
        return [hidden]

    def _admit(self) -> list[list[Search]]:
        admitted: list[list[Search]] = []
        prompts: set[tuple[int, ...]] = set()
        while self.next_in_line:
            prompts.add(tuple(self.next_in_line[0].request.prompt))
            if len(prompts) > 1 and sum(map(len, prompts)) > _PREFILL_TOKENS:
                break
            if (self.running or admitted) and not self._fits([*self.running, *admitted, self.next_in_line]):
                break
            admitted.append(self.next_in_line)
            self.next_in_line = next(self.waiting, None)
        return admitted

    def _fits(self, lanes: list[list[Search]]) -> bool:
        """Every lane of the cache is as long as the longest."""
        rows = sum(search.request.settings.num_beams for lane in lanes for search in lane)
        longest = max(len(lane[0].request.prompt) + _growth(lane) for lane in lanes)
        return rows <= self.max_rows and len(lanes) * longest <= self.max_slots

    def _start(self, lanes: list[list[Search]]) -> list[Tensor]:
        """Read each new prompt once, for all the searches that share it."""
        if not lanes:
            return []
        room = min(max(map(_growth, lanes)), _RESERVED_SLOTS)
        hidden, trails = self.cache.prefill([lane[0].request.prompt for lane in lanes], room)
        for lane, trail in zip(lanes, trails, strict=True):
            for search in lane:
                search.live[0].trail = trail
        self.running += lanes
        return [hidden[[index for index, lane in enumerate(lanes) for _ in lane]]]


def _choose(model: Llama, hidden: Tensor, searches: Sequence[Search]) -> None:
    """Advance the searches, given the last hidden state of each of their live hypotheses."""
    rows = [Row(search, hypothesis) for search in searches for hypothesis in search.live]
    options = iter(propose(model.lm_head(hidden), hidden, rows))
    for search in searches:
        search.advance(list(islice(options, len(search.live))))


def _sharing_a_lane(searches: Iterable[Search], most: int) -> Iterator[list[Search]]:
    for _, same_prompt in groupby(searches, lambda search: search.request.prompt):
        while lane := list(islice(same_prompt, most)):
            yield lane


def _growth(lane: list[Search]) -> int:
    """The most slots that a lane's answers can take."""
    return sum(search.request.longest * search.request.settings.num_beams for search in lane)
