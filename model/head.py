"""The output head. In training it gives log-probabilities without ever holding tokens × vocabulary logits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels import matmul

# Logits held at once. On a CPU they should stay in cache; an accelerator wants few, large kernels.
CPU_CHUNK_LOGITS = 1 << 21
ACCELERATOR_CHUNK_LOGITS = 1 << 26


class OutputHead(nn.Linear):
    """Scoring happens inside the module's own call because that is when ZeRO-3 has the weight gathered."""

    def __init__(self, hidden_size: int, vocab_size: int) -> None:
        super().__init__(hidden_size, vocab_size, bias=False)

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Any:
        return output_head(hidden, self.weight, targets)


def output_head(hidden: Tensor, weight: Tensor, targets: Tensor | None = None) -> Any:
    """Logits [N, V]; or, given targets [N], each one's fp32 log-probability and whether its logit is the highest."""
    return F.linear(hidden, weight) if targets is None else _TargetLogProbs.apply(hidden, weight, targets)


def _logit_chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Slices of the vocabulary, each with its fp32 logits, the targets' columns in it, and which targets it holds.

    Cutting the vocabulary, not the tokens, lets each row of the weight's gradient be written once, with no running sum.
    """
    budget = CPU_CHUNK_LOGITS if hidden.is_cpu else ACCELERATOR_CHUNK_LOGITS
    width = max(budget // max(len(hidden), 1) // 256, 1) * 256
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        logits = matmul(hidden, weight[words].T).float()  # [N, width]
        offset = targets[:, None] - start
        column = offset.clamp(0, logits.shape[1] - 1)
        yield words, logits, column, column == offset


class _TargetLogProbs(torch.autograd.Function):
    """log p(t) = z_t - log Σ_v exp(z_v) for z = W·h. Its gradient in z is onehot(t) - softmax(z)."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        target_logit = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        peaks, log_sums = [], []
        for _, logits, column, holds_target in _logit_chunks(hidden, weight, targets):
            target_logit = torch.where(holds_target, logits.gather(1, column), target_logit)
            peaks.append(peak := logits.amax(1, keepdim=True))
            log_sums.append(peak + logits.sub_(peak).exp_().sum(1, keepdim=True).log_())
        log_sum = torch.cat(log_sums, 1).logsumexp(1, keepdim=True)
        is_top = target_logit[:, 0] >= torch.cat(peaks, 1).amax(1)
        ctx.save_for_backward(hidden, weight, targets, log_sum)
        ctx.mark_non_differentiable(is_top)
        return (target_logit - log_sum)[:, 0], is_top

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, targets, log_sum = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for words, logits, column, holds_target in _logit_chunks(hidden, weight, targets):
            probabilities = logits.sub_(log_sum).exp_()
            grad_logits = probabilities.scatter_add_(1, column, -holds_target.float()).mul_(-grad[:, None])
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden += matmul(grad_logits, weight[words])
            if grad_weight is not None:
                grad_weight[words] = matmul(grad_logits.T, hidden)
        return grad_hidden.to(hidden.dtype), grad_weight, None
