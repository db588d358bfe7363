"""From `--model_name_or_path` to a folder on disk."""

import functools
import re
from pathlib import Path
from typing import Any

from ..errors import InputError, read_json

ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"]


def find_folder(name_or_path: str | Path, weights: bool = True) -> Path:
    """A local folder as it is, or a Hugging Face name, downloaded: without its weights if `weights` is false."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name_or_path)):
        raise InputError(f"{name_or_path} is neither a model folder nor a Hugging Face name such as owner/model.")
    return _download(str(name_or_path), weights)


@functools.cache  # each call asks the hub for the latest revision
def _download(name: str, weights: bool) -> Path:
    # Slow to import, and local folders do without them.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class SilentIfCached(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2})  # type: ignore[no-untyped-call]

    try:
        patterns = _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=SilentIfCached))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{name} is not a folder here, and Hugging Face did not serve it: {reason}") from error


def base_name(folder: Path) -> str | None:
    """The model that the adapter in `folder` was trained on, or None if the folder holds a whole model."""
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    if name := read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"):
        return str(name)
    raise InputError(f"{folder / ADAPTER_CONFIG} does not name its base_model_name_or_path.")


def find_settings(name_or_path: str | Path) -> list[Path]:
    """The folders to search, in order, for a model's config, tokenizer and template: its own, then its base's."""
    folder = find_folder(name_or_path, weights=False)
    base = base_name(folder)
    return [folder] if base is None else [folder, find_folder(base, weights=False)]
