"""The one message type, and the many spellings of it that become it."""

import json
from dataclasses import dataclass, field
from typing import Any, Required, TypedDict

from ..errors import InputError
from .tokenizer import check_text

MAX_NESTING = 64
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "ipython", "observation"], "tool"),
}
_JSON_NAMES = {str: "text", dict: "an object", list: "a list", bool: "true or false", type(None): "missing"}


class Message(TypedDict, total=False):
    role: Required[str]  # system, user, assistant or tool
    content: Required[str]
    weight: int  # 0 leaves an answer out of the loss
    tool_calls: list[dict[str, Any]]
    tool_call_id: str
    name: str
    reasoning_content: str


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)


def wrong_type(field: str, wanted: str, value: Any) -> InputError:
    found = "a number" if type(value) in (int, float) else _JSON_NAMES.get(type(value), type(value).__name__)
    return InputError(f"{field} is missing" if value is None else f"{field} must be {wanted}, but is {found}")


def lower_keys(value: Any, field: str) -> dict[str, Any]:
    """An object whose keys ignore letter case, and in which null means absent."""
    if not isinstance(value, dict):
        raise wrong_type(field, "an object", value)
    present = [(str(key).strip().lower(), item) for key, item in value.items() if item is not None]
    fields = dict(present)
    if len(fields) < len(present) and (twice := [key for key, item in present if item != fields[key]]):
        raise InputError(f"{field} has two different values for {twice[0]}")
    return fields


def parse_text(value: Any, field: str) -> str:
    """A string, or a list of text parts such as [{"type": "text", "text": "Hi"}]."""
    if isinstance(value, str):
        return check_text(value, field)
    if not isinstance(value, list):
        raise wrong_type(field, "text", value)
    texts = [part if isinstance(part, str) else lower_keys(part, f"a part of {field}").get("text") for part in value]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{field} has a part that is not text; images and audio are not supported")
    return check_text("".join(map(str, texts)), field)


def parse_messages(value: Any, field: str = "messages") -> list[Message]:
    value = parse_embedded_json(value, field)
    if not isinstance(value, list | tuple):
        raise wrong_type(field, "a list of messages", value)
    return [parse_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def parse_message(value: Any, field: str) -> Message:
    """OpenAI's role and content, or ShareGPT's from and value."""
    fields = lower_keys(value, field)
    role_key = "from" if "from" in fields and "role" not in fields else "role"
    content_key = "value" if "content" not in fields and ("value" in fields or role_key == "from") else "content"
    speaker = parse_text(fields.get(role_key), f"{field}.{role_key}").strip().lower()
    if speaker not in _ROLES:
        raise InputError(f"{field}.{role_key} is {speaker[:40]!r}, not system, user, assistant or tool")
    content, calls = fields.get(content_key), fields.get("tool_calls") or fields.get("function_call")
    if speaker == "function_call":  # ShareGPT writes the call as the message's text
        content, calls = None, content
    message = Message(
        role=_ROLES[speaker], content="" if calls and content is None else parse_text(content, f"{field}.{content_key}")
    )
    if calls:
        message["tool_calls"] = [_parse_call(call, f"{field}.tool_calls") for call in parse_list(calls, field)]
    if "weight" in fields:
        if fields["weight"] not in (0, 1, "0", "1"):
            raise InputError(f"{field}.weight must be 0 or 1")
        message["weight"] = int(fields["weight"])
    if "reasoning_content" in fields:
        message["reasoning_content"] = parse_text(fields["reasoning_content"], f"{field}.reasoning_content")
    if message["role"] == "tool":
        for key in ("tool_call_id", "name"):
            if key in fields:
                message[key] = check_text(str(fields[key]), f"{field}.{key}")
    return message


def _parse_call(value: Any, field: str) -> dict[str, Any]:
    """A tool call as chat templates expect it: OpenAI's layout, with the arguments as an object."""
    call = lower_keys(value, field)
    function = lower_keys(call.get("function", call), f"{field}.function")
    name = parse_text(function.get("name"), f"{field}.name")
    arguments = parse_embedded_json(function.get("arguments") or {}, f"{field}.arguments")
    identifier = {"id": call["id"]} if "id" in call else {}
    return identifier | {"type": "function", "function": {"name": name, "arguments": arguments}}


def parse_list(value: Any, field: str) -> list[Any]:
    """Tools or tool calls: a list or a single one, as they are or as JSON text."""
    value = parse_embedded_json(value, field)
    return value if isinstance(value, list) else [value]


def parse_embedded_json(value: Any, field: str) -> Any:
    """A list or an object, which a table's cell can hold only as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return check_nesting(json.loads(value))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{field} must be a list or an object, but is text that is not JSON ({error})") from None


def check_nesting(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise InputError(f"it is nested more than {MAX_NESTING} levels deep")
