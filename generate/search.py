"""The state of one answer in the making. Nothing here runs the model: the engine asks, and reports back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.cache import Trail
from .completion import Completion, FilterStep, FinishReason
from .decoding import Settings
from .text import cut_at_stop


@dataclass(frozen=True)
class Request:
    """A prompt, and all that decides how its answers go on and where they end."""

    prompt: list[int]
    settings: Settings
    stop_ids: frozenset[int]
    context: int
    decode: Callable[[Sequence[int]], str]

    @property
    def longest(self) -> int:
        """The most tokens that an answer can have."""
        return min(self.settings.max_new_tokens, self.context - len(self.prompt))

    @property
    def streams(self) -> bool:
        """Whether there is just one answer, whose tokens are final as soon as they are chosen."""
        settings = self.settings
        return settings.num_beams == settings.num_return_sequences == 1 and not settings.asked.with_greedy

    def finish_reason(self, tokens: Sequence[int]) -> FinishReason | None:
        if tokens[-1] in self.stop_ids:
            return "stop"
        if self.settings.asked.stop:
            text = self.decode(tokens)
            if any(stop in text for stop in self.settings.asked.stop):
                return "stop_string"
        if len(tokens) < self.longest:
            return None
        return "length" if len(tokens) == self.settings.max_new_tokens else "context"


class Record(NamedTuple):
    """What the user asked to have kept from one step."""

    scores: Tensor | None = None
    hidden: Tensor | None = None
    filters: FilterStep | None = None


class Option(NamedTuple):
    """A possible next token."""

    token: int
    logprob: float  # the model's own
    gain: float  # in beam search, the log-probability after penalties
    record: Record


@dataclass
class Hypothesis:
    """An answer so far: one row of the batch."""

    request: Request
    steps: tuple[Option, ...] = ()
    tokens: tuple[int, ...] = ()
    total: float = 0.0  # the sum of the gains
    finish_reason: FinishReason | None = None
    trail: Trail | None = None  # where the cache holds the tokens that the model has read

    def extended(self, option: Option) -> "Hypothesis":
        tokens = (*self.tokens, option.token)
        reason = self.request.finish_reason(tokens)
        return Hypothesis(self.request, (*self.steps, option), tokens, self.total + option.gain, reason, self.trail)

    def text(self) -> str:
        tokens = self.tokens[:-1] if self.finish_reason == "stop" else self.tokens
        return cut_at_stop(self.request.decode(tokens), self.request.settings.asked.stop)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        scores, hidden, filters = zip(*(step.record for step in self.steps), strict=True)
        return Completion(
            self.text(),
            list(self.tokens),
            [step.logprob for step in self.steps],
            self.finish_reason,
            scores=None if scores[0] is None else torch.stack(scores),
            hidden_states=None if hidden[0] is None else torch.stack(hidden),
            filter_steps=None if filters[0] is None else list(filters),
        )


class Search(ABC):
    """A way to grow answers to one prompt. It is over when no hypothesis is live."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.live = [Hypothesis(request)]
        self.finished: list[Hypothesis] = []

    @abstractmethod
    def advance(self, options: list[list[Option]]) -> None:
        """Take one step, given the next tokens on offer for each live hypothesis, best first."""

    def completions(self) -> list[Completion]:
        return [hypothesis.completion() for hypothesis in self.finished]


class Greedy(Search):
    """One hypothesis, which takes the token that it is offered."""

    def advance(self, options: list[list[Option]]) -> None:
        hypothesis = self.live[0].extended(options[0][0])
        self.live, self.finished = ([], [hypothesis]) if hypothesis.finish_reason else ([hypothesis], [])


class Sample(Greedy):
    """The same, but the token on offer is drawn with this search's own random stream."""

    def __init__(self, request: Request, index: int) -> None:
        super().__init__(request)
        seed = request.settings.asked.seed
        # The prompt is part of the seed, so that the prompts of a file do not all have the same luck.
        self.random = np.random.default_rng(None if seed is None else [seed, index, *request.prompt])
