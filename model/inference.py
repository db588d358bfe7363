"""Makes a loaded model faster at decoding, from outside. It computes the same, but can no longer train or be saved.

A decoding step reads every weight once for a handful of rows, so its cost is memory traffic and per-call overhead.
"""

import torch
from torch import Tensor, nn

from .config import Config
from .llama import Attention, Block, Llama

_TYPICAL_ROWS = 8  # oneDNN picks a weight layout for this many rows; it serves any number


@torch.no_grad()
def prepare_for_inference(model: Llama) -> Llama:
    """Fuse the projections that share an input, and on a CPU store the weights as oneDNN reads them. In place."""
    for block in model.layers:
        assert isinstance(block, Block)
        block.self_attn = FusedAttention(model.config, block.self_attn)
        mlp = block.mlp
        if not mlp.fused_gate_up:
            mlp.gate_up_proj, mlp.fused_gate_up = _stacked(mlp.gate_proj, mlp.up_proj), True
            del mlp.gate_proj, mlp.up_proj
        _prepack(block)
    _prepack(model)
    return model.eval().requires_grad_(False)


class FusedAttention(Attention):
    """Queries, keys and values from one matrix product."""

    def __init__(self, config: Config, plain: Attention) -> None:
        with torch.device("meta"):
            super().__init__(config, plain.layer)
        for name, child in plain.named_children():
            setattr(self, name, child)
        self.qkv_proj = _stacked(self.q_proj, self.k_proj, self.v_proj)
        self.head_counts = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        del self.q_proj, self.k_proj, self.v_proj

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv_proj(x).view(x.shape[0], -1, self.head_dim).split_with_sizes(self.head_counts, 1)
        return q, k, v


class PrepackedLinear(nn.Module):
    """A linear layer whose weight is stored in the order in which oneDNN's kernel reads it."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.offset = None if linear.bias is None else linear.bias.detach()
        self.multiply = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: Tensor) -> Tensor:
        product: Tensor = self.multiply(x, self.packed, self.offset, "none", [], "")
        return product


def _stacked(*layers: nn.Linear) -> nn.Linear:
    """One layer that gives the outputs of all of these, side by side."""
    stacked = nn.Linear(layers[0].in_features, sum(layer.out_features for layer in layers), bias=False, device="meta")
    stacked.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
    if layers[0].bias is not None:
        stacked.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    return stacked


def _prepack(module: nn.Module) -> None:
    for name, child in module.named_children():
        if not isinstance(child, nn.Linear):
            _prepack(child)
        elif _onednn_multiplies(child.weight):
            setattr(module, name, PrepackedLinear(child))


def _onednn_multiplies(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
