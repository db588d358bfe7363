"""The maths of decoding: pure functions on fp32 logits, in the order in which they are applied.

Logits are [rows, vocabulary]. Each setting is a column, [rows, 1], so every row has its own.
A filter rules a token out by setting its logit to -inf; the softmax then shares its mass among the rest.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .decoding import COLDEST

_BANDS, _BANDS_PER_NAT = 1024, 32
_ROUNDING = 1e-6  # a softmax in fp32 can make 0.5 + 0.25 fall just short of 0.75


def repetition_penalty(logits: Tensor, seen: Tensor, theta: Tensor, literal: bool = False) -> Tensor:
    """CTRL's penalty (Keskar et al., 2019): p_i ∝ exp(x_i / (T · I(i ∈ g))), with I = θ where `seen`, else 1.

    Dividing a negative logit by θ > 1 raises it, so the `literal` formula rewards an unlikely repeat.
    By default negative logits are multiplied by θ instead.
    """
    penalised = logits / theta if literal else torch.where(logits < 0, logits * theta, logits / theta)
    return torch.where(seen, penalised, logits)


def temperature(logits: Tensor, t: Tensor) -> Tensor:
    """p_i ∝ exp(x_i / T). At T = 0, the limit: only the best token is left, the first of them in a tie."""
    greedy = t < COLDEST
    if not greedy.any():
        return logits / t
    not_best = torch.ones_like(logits, dtype=torch.bool).scatter(-1, logits.argmax(-1, keepdim=True), False)
    return torch.where(greedy, logits.masked_fill(not_best, -math.inf), logits / t)


def top_k(logits: Tensor, k: Tensor) -> Tensor:
    """Keep the k best tokens, and any that tie with the k-th (Fan et al., 2018). k = 0 keeps all."""
    k = k.where(k < logits.shape[-1], 0)
    best = logits.topk(max(int(k.max()), 1)).values
    kth = best.gather(-1, (k - 1).clamp(min=0)).masked_fill(k == 0, -math.inf)
    return logits.masked_fill(logits < kth, -math.inf)


def top_p(logits: Tensor, p: Tensor) -> Tensor:
    """Keep the smallest set of best tokens whose mass reaches p (Holtzman et al., 2020). p = 1 keeps all.

    So a token stays if the tokens ahead of it hold less than p, or if it is the best. In a tie the lower id is ahead.
    Sorting the vocabulary would cost more than a small model's forward pass, so two steps narrow it down. Tokens under
    (1 - p) / V hold less than 1 - p between them, and are out. The rest are dealt into bands by log-probability, and
    only the band in which the running mass reaches p is sorted.
    """
    probs, keeps_all = logits.softmax(-1), p >= 1
    floor = ((1 - p) / (2 * logits.shape[-1])).masked_fill(keeps_all, math.inf)  # halved, to be clear of rounding
    places = _places(probs >= floor)  # into the flattened logits
    rows, mass = places // logits.shape[-1], probs.take(places).double()
    enough = (p - _ROUNDING).clamp(min=1e-30).take(rows)  # above zero, so that the best token always stays

    bands = rows * _BANDS + mass.log().mul_(-_BANDS_PER_NAT).clamp_(max=_BANDS - 1).long()
    band_mass = mass.new_zeros(len(probs) * _BANDS).scatter_add_(0, bands, mass)
    through = band_mass.view(-1, _BANDS).cumsum(-1).flatten()
    ahead = (through - band_mass).take(bands)
    edge = _places((through.take(bands) >= enough) & (ahead < enough))
    ahead.index_add_(0, edge, _mass_ahead(mass.take(edge), rows.take(edge)))

    kept = places.take(_places(ahead < enough))
    nucleus = torch.full_like(probs, -math.inf).put_(kept, logits.take(kept))
    return torch.where(keeps_all, logits, nucleus) if keeps_all.any() else nucleus


def _places(mask: Tensor) -> Tensor:
    """The flat index of each true entry. On a CPU, torch's `nonzero` would take half of top-p's time."""
    return torch.from_numpy(np.flatnonzero(mask.numpy())) if mask.is_cpu else mask.flatten().nonzero()[:, 0]


def _mass_ahead(probs: Tensor, rows: Tensor) -> Tensor:
    """For a flat list of tokens, grouped by row: the mass of the listed tokens that rank above each in its row."""
    order = probs.argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    running = probs[order].cumsum(0) - probs[order]
    return running.scatter(0, order, running - running[torch.searchsorted(rows, rows)])


def min_p(logits: Tensor, p: Tensor) -> Tensor:
    """Keep the tokens at least p times as likely as the best (Nguyen et al., 2024): x_i ≥ max x + log p."""
    return logits.masked_fill(logits < logits.amax(-1, keepdim=True) + p.log() - _ROUNDING, -math.inf)


def noise_shape(vocabulary: int) -> tuple[int, int]:
    """The shape of one row's noise for `draw`."""
    return 2, math.isqrt(vocabulary - 1) + 1


def draw(probs: Tensor, noise: Tensor) -> Tensor:
    """One token for each row, by an exponential race: with E_i ~ Exp(1), argmax p_i / E_i is i with probability p_i.

    The vocabulary is laid out as a square. One race picks a line by its mass and a second picks a token in that line,
    so a row needs 2√V random numbers, not V. Unlike a walk along the cumulative sum, a race hardly ever changes its
    winner when rounding moves the probabilities, which keeps a seeded sample the same in any batch.
    """
    rows, _, side = noise.shape
    noise = noise.clamp(min=1e-30)  # 0 / 0 would win the race
    square = F.pad(probs, (0, side * side - probs.shape[-1])).view(rows, side, side)
    line = (square.sum(-1) / noise[:, 0]).argmax(-1)
    place = (square[torch.arange(rows, device=probs.device), line] / noise[:, 1]).argmax(-1)
    return line * side + place
