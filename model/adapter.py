"""LoRA adapters on disk, in peft's format."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, read_json
from .hub import ADAPTER_CONFIG
from .lora import LoRAConfig
from .weights import Shapes, Weights, write_weights

PREFIX = "base_model.model."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"  # despite the name, peft stores the rows themselves
_READ_OPTIONS = {"r", "lora_alpha", "lora_dropout", "target_modules", "trainable_token_indices"}
# Options that only describe the adapter, or that matter only when another one is set.
_INERT_OPTIONS = {
    "base_model_name_or_path", "peft_version", "auto_mapping", "inference_mode", "megatron_core",
    "qalora_group_size", "layers_pattern",
}  # fmt: skip
# The values that are implemented. Every other option must be off. Initialisers such as PiSSA change the base weights.
_ALLOWED_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "revision": ["main"],
    "init_lora_weights": [True, "gaussian"],
}


def read_adapter(folder: Path) -> tuple[LoRAConfig, Weights]:
    path = folder / ADAPTER_CONFIG
    options = read_json(path)
    for key, value in options.items():
        is_off = value is None or value is False or value in ([], {})
        if not is_off and key not in _READ_OPTIONS | _INERT_OPTIONS and value not in _ALLOWED_VALUES.get(key, []):
            raise InputError(f"{path}: peft's option {key} = {value!r} is not implemented.")
    if missing := [key for key in ("r", "lora_alpha", "target_modules") if not options.get(key)]:
        raise InputError(f"{path} lacks {', '.join(missing)}.")
    weights = Weights(folder, "adapter_model")
    rows = options.get("trainable_token_indices") or {}
    rows = {"embed_tokens": rows} if isinstance(rows, list) else {k.rpartition(".")[2]: v for k, v in rows.items()}
    targets = options["target_modules"]
    config = LoRAConfig(
        rank=options["r"],
        alpha=options["lora_alpha"],
        dropout=options.get("lora_dropout") or 0.0,
        targets=targets if isinstance(targets, str) else tuple(sorted(targets)),
        nf4=weights.metadata.get("base_quantization") == "nf4",
        embedding_rows=tuple(rows.get("embed_tokens", ())),
        head_rows=tuple(rows.get("lm_head", ())),
    )
    return config, weights


def write_adapter(folder: Path, config: LoRAConfig, base: str, shapes: Shapes, fetch: Callable[[str], Tensor]) -> None:
    rows = {"embed_tokens": config.embedding_rows, "lm_head": config.head_rows}
    options: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "target_modules": config.targets,
        "trainable_token_indices": {layer: ids for layer, ids in rows.items() if ids} or None,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(options, indent=2))
    # peft's config has no place for the base's quantisation, and peft reads no shards.
    metadata = {"base_quantization": "nf4"} if config.nf4 else {}
    write_weights(folder, "adapter_model", shapes, torch.float32, fetch, metadata, shard_bytes=math.inf)
