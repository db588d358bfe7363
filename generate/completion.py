"""What decoding returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

# A stop token, one of the `stop` texts, max_new_tokens, or the end of the model's context.
FinishReason = Literal["stop", "stop_string", "length", "context"]


@dataclass(frozen=True)
class FilterStep:
    """What the filters did to the leading candidates for one token. Both dicts go by stage, in the order applied."""

    candidates: list[int]
    probabilities: dict[str, list[float]]  # of each candidate
    tokens_left: dict[str, int]  # in the whole vocabulary


@dataclass(frozen=True)
class Beam:
    """A beam that survived a step, or finished in it."""

    token_ids: list[int]
    logprob: float
    finished: bool


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop token or the `stop` text
    token_ids: list[int]  # the new tokens only, with the stop token if one came
    logprobs: list[float]  # the model's own, before any penalty or filter
    finish_reason: FinishReason
    score: float | None = None  # what beam search ranks by
    scores: "Tensor | None" = None  # output_scores: [tokens, vocabulary], after the filters
    hidden_states: "Tensor | None" = None  # output_hidden_states: [tokens, hidden], what the head saw
    filter_steps: list[FilterStep] | None = None  # explain, when greedy or sampling
    beam_steps: list[list[Beam]] | None = None  # explain, in beam search
