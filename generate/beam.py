"""Beam search, with transformers' rules for scoring and stopping."""

import heapq
from dataclasses import replace

from .completion import Beam, Completion
from .search import Hypothesis, Option, Request, Search


def beam_score(logprob: float, length: int, length_penalty: float) -> float:
    """Σ log p / length^α, over the generated tokens and the stop token. α = 0 is neutral; more favours long text."""
    return float(logprob / length**length_penalty)


class BeamSearch(Search):
    """Keep the `num_beams` likeliest unfinished answers, and the `num_beams` best finished ones."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.settings = request.settings
        self.history: list[list[Beam]] = []

    def advance(self, options: list[list[Option]]) -> None:
        width = self.settings.num_beams
        offers = [[(beam, option) for option in own] for beam, own in zip(self.live, options, strict=True)]
        best_first = heapq.merge(*offers, key=lambda offer: -(offer[0].total + offer[1].gain))

        live: list[Hypothesis] = []
        ended: list[Hypothesis] = []
        for rank, (beam, option) in enumerate(best_first):
            child = beam.extended(option)
            if not child.finish_reason:
                live.append(child)
            elif rank < width:  # an ending counts only if it would have made the beam
                ended.append(child)
            if len(live) == width or (rank >= width and len(child.tokens) == self.request.longest):
                break

        self.finished = heapq.nlargest(width, self.finished + ended, key=self.score)
        self.live = live if live and self.may_improve(live[0]) else []
        if self.settings.asked.explain:
            ranked = sorted(live + ended, key=lambda beam: -beam.total)
            self.history.append([Beam(list(beam.tokens), beam.total, bool(beam.finish_reason)) for beam in ranked])

    def score(self, beam: Hypothesis) -> float:
        return beam_score(beam.total, len(beam.tokens), self.settings.length_penalty)

    def may_improve(self, best: Hypothesis) -> bool:
        """Whether the best live beam might yet displace the worst finished one.

        Its log-probability can only fall. With α > 0 its score can still rise by growing longer: `early_stopping`
        "never" allows for that, and False assumes that it will not happen. True does not ask.
        """
        early_stopping, alpha = self.settings.early_stopping, self.settings.length_penalty
        if len(self.finished) < self.settings.num_beams:
            return True
        if early_stopping is True:
            return False
        length = self.request.longest if early_stopping == "never" and alpha > 0 else len(best.tokens)
        return beam_score(best.total, length, alpha) > self.score(self.finished[-1])

    def completions(self) -> list[Completion]:
        best = self.finished[: self.settings.num_return_sequences]
        return [replace(beam.completion(), score=self.score(beam), beam_steps=self.history or None) for beam in best]
