"""The sizes and switches of a model, read from its config.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError, read_json

# What transformers assumes for a key that config.json leaves out.
_COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "initializer_range": 0.02}
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS | {"num_key_value_heads": 32},
    "qwen3": _QWEN_DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128},
    "glm": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1.5625e-07,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
    },
}
# Settings that would change the maths, each with the one value that is implemented.
_FIXED_SETTINGS = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "rope_interleaved": False,
    "is_causal": True,
    "quantization_config": None,
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class RopeConfig:
    rope_theta: float
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    partial_rotary_factor: float = 1.0  # GLM turns only the first half of each head,
    interleaved: bool = False  # and pairs neighbours, where Llama pairs i with i + head_dim / 2


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope: RopeConfig
    tie_word_embeddings: bool
    # The relatives of Llama differ from it only in these.
    windows: tuple[int | None, ...]  # Mistral: how many tokens each layer sees, the current one included
    qkv_bias: bool  # Qwen2, GLM
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool  # Qwen3
    fused_gate_up: bool  # GLM
    raw: dict[str, Any] = field(compare=False, repr=False)  # config.json, with the defaults filled in


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.exists():
        raise InputError(f"{folder} has no config.json, so it is not a model in the Hugging Face layout.")
    settings = read_json(path)
    try:
        return parse_config(settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def parse_config(settings: dict[str, Any]) -> Config:
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in FAMILY_DEFAULTS:
        raise InputError(f"model_type {family!r} is not implemented. These are: {', '.join(FAMILY_DEFAULTS)}.")
    for architecture in settings.get("architectures") or []:
        if architecture.lower() != f"{family}forcausallm":
            raise InputError(f"architecture {architecture} is not implemented; only causal language models are.")
    for key, implemented in _FIXED_SETTINGS.items():
        if settings.get(key) not in (None, implemented):
            raise InputError(f"{key} = {settings[key]!r} is not implemented.")

    raw = _COMMON_DEFAULTS | FAMILY_DEFAULTS[family] | settings
    hidden_size, heads = _positive(raw, "hidden_size"), _positive(raw, "num_attention_heads")
    kv_heads = _positive(raw, "num_key_value_heads", heads)
    head_dim = _positive(raw, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise InputError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads}).")
    if head_dim % 2:
        raise InputError(f"head_dim ({head_dim}) must be even, since RoPE turns pairs.")
    attention_bias = bool(raw.get("attention_bias")) and family != "mistral"
    return Config(
        vocab_size=_positive(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_positive(raw, "intermediate_size"),
        num_hidden_layers=_positive(raw, "num_hidden_layers"),
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=_positive(raw, "max_position_embeddings"),
        rms_norm_eps=_positive(raw, "rms_norm_eps", kind=float),
        rope=_parse_rope(raw),
        tie_word_embeddings=bool(raw.get("tie_word_embeddings")),
        windows=_parse_windows(raw),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias and family in ("llama", "qwen3"),
        mlp_bias=bool(raw.get("mlp_bias")) and family == "llama",
        qk_norm=family == "qwen3",
        fused_gate_up=family == "glm",
        raw=raw,
    )


def config_json(config: Config, dtype_name: str) -> dict[str, Any]:
    """What to write as config.json. RoPE is in both layouts: a reader that misses its own falls back silently."""
    rope = config.rope
    scaling = {"rope_type": rope.rope_type} | {key: getattr(rope, key) for key in _ROPE_KEYS[rope.rope_type]}
    shared = {"rope_theta": rope.rope_theta}
    if rope.interleaved:
        shared["partial_rotary_factor"] = rope.partial_rotary_factor
    layouts = {"rope_scaling": None if rope.rope_type == "default" else scaling, "rope_parameters": scaling | shared}
    names = {"architectures": [f"{config.raw['model_type'].capitalize()}ForCausalLM"]}
    return config.raw | shared | layouts | names | {"dtype": dtype_name, "torch_dtype": dtype_name}


def _positive(raw: dict[str, Any], key: str, default: int | None = None, kind: type = int) -> Any:
    value = default if raw.get(key) is None else raw[key]
    if isinstance(value, bool) or not isinstance(value, (int, kind)) or value <= 0:  # type: ignore[operator]
        raise InputError(f"{key} must be a positive {'integer' if kind is int else 'number'}, not {value!r}.")
    return value


def _parse_rope(raw: dict[str, Any]) -> RopeConfig:
    # transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 puts both in `rope_parameters`.
    new, old = raw.get("rope_parameters") or {}, raw.get("rope_scaling") or {}
    rope, kind = raw | new | old, (old or new).get("rope_type") or (old or new).get("type") or "default"
    if kind not in _ROPE_KEYS:
        raise InputError(f"RoPE type {kind!r} is not implemented. These are: {', '.join(_ROPE_KEYS)}.")
    is_glm, rotated_share = raw["model_type"] == "glm", _positive(rope, "partial_rotary_factor", 1, float)
    if rotated_share != 1 and not is_glm:
        raise InputError(f"partial_rotary_factor = {rotated_share} is not implemented for {raw['model_type']}.")
    numbers = {key: _positive(rope, key, kind=float) for key in ("rope_theta", *_ROPE_KEYS[kind])}
    return RopeConfig(rope_type=kind, partial_rotary_factor=rotated_share, interleaved=is_glm, **numbers)


def _parse_windows(raw: dict[str, Any]) -> tuple[int | None, ...]:
    family, layers = raw["model_type"], range(raw["num_hidden_layers"])
    slides = family == "mistral" or (family.startswith("qwen") and raw.get("use_sliding_window"))
    if not slides or raw["sliding_window"] is None:
        return tuple(None for _ in layers)
    window = _positive(raw, "sliding_window")
    if kinds := raw.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    return tuple(window if family == "mistral" or layer >= raw["max_window_layers"] else None for layer in layers)
