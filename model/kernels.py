"""RMSNorm and SwiGLU with their backward passes written out. Autograd's own would keep three times the activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # Accelerators have a fused kernel that keeps as little.
    y: Tensor = _RMSNorm.apply(x, weight, eps) if x.is_cpu else F.rms_norm(x, weight.shape, weight, eps)
    return y


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    y: Tensor = _SwiGLU.apply(gate, up) if gate.requires_grad else F.silu(gate) * up  # decoding counts each call
    return y


class _RMSNorm(torch.autograd.Function):
    """y = n·w, with n = x·r and r = 1 / sqrt(mean(x²) + ε). For g = dy·w, dx = r·(g - n·mean(g·n))."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        r = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, r)
        return wide.mul_(r).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, r = ctx.saved_tensors
        n, grad = x.to(torch.float32, copy=True).mul_(r), grad.to(torch.float32, copy=True)
        grad_times_n, wide_weight = grad * n, weight.float()
        grad_weight = grad_times_n.flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        mean = (grad_times_n @ wide_weight)[..., None] / x.shape[-1]
        return grad.mul_(wide_weight).addcmul_(n, mean, value=-1).mul_(r).to(x.dtype), grad_weight, None


class _SwiGLU(torch.autograd.Function):
    """y = silu(gate)·up."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
