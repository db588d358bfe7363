"""From a batch of logits to the next tokens on offer for each row, under each row's own settings."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from . import logits as maths
from .beam import BeamSearch
from .completion import FilterStep
from .search import Greedy, Hypothesis, Option, Record, Sample, Search

_CANDIDATES_SHOWN = 5
_CPU_CHUNK_LOGITS = 400_000  # the filters make many passes, which are twice as fast on logits that stay in cache


class Row(NamedTuple):
    search: Search
    hypothesis: Hypothesis


def propose(logits: Tensor, hidden: Tensor, rows: Sequence[Row]) -> list[list[Option]]:
    """Each row's options, best first: one if it is greedy or sampled, many if it is a beam."""
    options: dict[int, list[Option]] = {}
    chunk = max(_CPU_CHUNK_LOGITS // logits.shape[-1], 1) if logits.is_cpu else len(rows)
    for method in (Greedy, Sample, BeamSearch):
        of_method = [place for place, row in enumerate(rows) if type(row.search) is method]
        for places in (of_method[start : start + chunk] for start in range(0, len(of_method), chunk)):
            index = torch.tensor(places, device=logits.device)
            alike = _propose_alike(
                logits.index_select(0, index).float(), hidden[index], [rows[place] for place in places]
            )
            options.update(zip(places, alike, strict=True))
    return [options[place] for place in range(len(rows))]


def _propose_alike(logits: Tensor, hidden: Tensor, rows: list[Row]) -> list[list[Option]]:
    """The same, for rows that share a method."""
    method, hypotheses = type(rows[0].search), [row.hypothesis for row in rows]
    logprobs = logits.log_softmax(-1)
    # Beams add up log-probabilities, so theirs are what the penalty acts on, as in transformers.
    stages = _constrain(logprobs if method is BeamSearch else logits, hypotheses)
    if method is Sample:
        stages |= _filter(_last(stages), hypotheses)
    scores = _last(stages)

    if method is Sample:
        shape = maths.noise_shape(scores.shape[-1])
        noise = [
            search.random.standard_exponential(shape, np.float32) for search, _ in rows if isinstance(search, Sample)
        ]
        tokens = maths.draw(scores.softmax(-1), torch.from_numpy(np.stack(noise)).to(scores.device))[:, None]
    elif method is BeamSearch:
        # Enough to fill the beam from one parent, even if the best of its children end.
        count = max(2 * row.request.settings.num_beams + len(row.request.stop_ids) for row in hypotheses)
        tokens = scores.topk(min(count, scores.shape[-1])).indices
    else:
        tokens = scores.max(-1, keepdim=True).indices

    columns = tokens.tolist(), logprobs.gather(-1, tokens).tolist(), scores.gather(-1, tokens).tolist()
    options = []
    for index, (row, ids, own_logprobs, gains) in enumerate(zip(hypotheses, *columns, strict=True)):
        asked = row.request.settings.asked
        record = Record(
            scores[index].to("cpu", copy=True) if asked.output_scores else None,
            hidden[index].to("cpu", copy=True) if asked.output_hidden_states else None,
            _explain(stages, index, ids[0]) if asked.explain and method is not BeamSearch else None,
        )
        offers = zip(ids, own_logprobs, gains, strict=True)
        options.append([Option(token, logprob, gain, record) for token, logprob, gain in offers if gain > -math.inf])
    return options


def _constrain(logits: Tensor, rows: list[Hypothesis]) -> dict[str, Tensor]:
    """The logits after each of the stages that every method shares. A stage that no row wants is left out."""
    stages = {"model": logits}
    settings = [row.request.settings for row in rows]
    if any(own.repetition_penalty != 1 for own in settings):
        theta = logits.new_tensor([[own.repetition_penalty] for own in settings])
        seen = logits.new_zeros(logits.shape, dtype=torch.bool)
        seen.view(-1)[_places(logits, [_seen(row) for row in rows])] = True
        stages["repetition_penalty"] = logits = maths.repetition_penalty(logits, seen, theta)
    too_early = [row.request.stop_ids if len(row.tokens) < row.request.settings.min_new_tokens else () for row in rows]
    if any(too_early):
        stages["min_new_tokens"] = logits = (
            logits.flatten().index_fill(0, _places(logits, too_early), -math.inf).view_as(logits)
        )
    if any(own.asked.logits_processor for own in settings):
        stages["logits_processor"] = logits = torch.stack(list(map(_process, rows, logits.clone())))
    if not logits.amax(-1).isfinite().all():
        if stages["model"].amax(-1).isfinite().all():
            raise InputError(f"No token can be chosen after {list(stages)[-1]}: it left only -inf, or a NaN or inf.")
        raise InputError("The model's logits hold NaN or inf. If it runs in float16, try bfloat16 or float32.")
    return stages


def _filter(logits: Tensor, rows: list[Hypothesis]) -> dict[str, Tensor]:
    """The logits after each of the stages of sampling."""
    stages = {}
    for name, function, off in (
        ("temperature", maths.temperature, 1.0),
        ("top_k", maths.top_k, 0),
        ("top_p", maths.top_p, 1.0),
        ("min_p", maths.min_p, 0.0),
    ):
        values = [[getattr(row.request.settings, name)] for row in rows]
        if any(value != [off] for value in values):
            column = torch.tensor(values, dtype=torch.long if name == "top_k" else torch.float32, device=logits.device)
            stages[name] = logits = function(logits, column)
    return stages


def _last(stages: dict[str, Tensor]) -> Tensor:
    return next(reversed(stages.values()))


def _seen(row: Hypothesis) -> set[int]:
    """Stop tokens are left out: earlier turns hold them, and a penalty on them would keep answers from ending."""
    prompt = row.request.prompt if row.request.settings.asked.penalize_prompt else ()
    return {*prompt, *row.tokens} - row.request.stop_ids


def _places(logits: Tensor, tokens: Sequence[Collection[int]]) -> Tensor:
    """Each row's tokens, as indices into the flattened logits. Made on the host, so a GPU gets no kernel per row."""
    flat = [np.fromiter(ids, np.int64) + row * logits.shape[-1] for row, ids in enumerate(tokens)]
    return torch.from_numpy(np.concatenate(flat)).to(logits.device)


def _process(row: Hypothesis, logits: Tensor) -> Tensor:
    processor = row.request.settings.asked.logits_processor
    result = processor([*row.request.prompt, *row.tokens], logits) if processor else logits
    if not isinstance(result, Tensor) or result.shape != logits.shape:
        raise InputError(f"logits_processor must return a tensor of the shape it was given, {list(logits.shape)}.")
    return result.float()


def _explain(stages: dict[str, Tensor], row: int, chosen: int) -> FilterStep:
    """Follow the model's favourites, and the token that was chosen, through the stages."""
    logits = stages["model"][row]
    candidates = list(dict.fromkeys([*logits.topk(min(_CANDIDATES_SHOWN, len(logits))).indices.tolist(), chosen]))
    return FilterStep(
        candidates,
        {name: stage[row].softmax(-1)[candidates].tolist() for name, stage in stages.items()},
        {name: int(stage[row].isfinite().sum()) for name, stage in stages.items()},
    )
