"""Command lines from dataclasses: each field is a flag, and a `--config` file holds the same keys."""

import argparse
import dataclasses
import json
import sys
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from .errors import InputError, suggest

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Flags = TypeVar("Flags", bound="DataclassInstance")

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def flag(default: Any = dataclasses.MISSING, *, help: str, alias: str | None = None) -> Any:
    """A dataclass field with help text. With no default, the flag is required."""
    return dataclasses.field(default=default, metadata={"help": help, "alias": alias})


def parse_flags(schema: type[Flags], argv: Sequence[str] | None = None, prog: str | None = None) -> Flags:
    """Fill the dataclass `schema` from its defaults, then the `--config` file, then the command line."""
    parser = build_parser(schema, prog)
    given = _parse(parser, sys.argv[1:] if argv is None else argv)
    if "config" in given:
        path = Path(given.pop("config"))
        try:
            given = _parse(parser, _config_as_argv(path)) | given
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    required = [field.name for field in dataclasses.fields(schema) if field.default is dataclasses.MISSING]
    if missing := [f"--{name}" for name in required if name not in given]:
        raise InputError(f"Missing {', '.join(missing)}. See --help.")
    return schema(**given)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def build_parser(schema: type, prog: str | None = None) -> argparse.ArgumentParser:
    parser = _Parser(prog, "%(prog)s [flags]", schema.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="A YAML or JSON file with the same keys. Flags override it.")
    hints = typing.get_type_hints(schema)
    for field in dataclasses.fields(schema):
        names = [f"--{name}" for name in (field.name, field.metadata.get("alias")) if name]
        text = field.metadata.get("help", "")
        if field.default is dataclasses.MISSING:
            text += " Required."
        elif field.default not in (None, ()):
            text += f" Default: {field.default}."
        parser.add_argument(*names, help=text.replace("%", "%%"), **_argparse_options(hints[field.name]))
    return parser


def _argparse_options(hint: Any) -> dict[str, Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = [kind for kind in (typing.get_args(hint) if is_union else [hint]) if kind is not types.NoneType]
    if typing.get_origin(kinds[0]) in (list, tuple, Sequence):
        return _argparse_options(typing.get_args(kinds[0])[0]) | {"nargs": "+", "action": "extend"}
    words = [word for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind)]
    if bool in kinds:  # `--bf16`, `--bf16 True` and `--bf16 False` all parse
        shown = ["True", "False", *words]
        values = _BOOLEANS | {word: word for word in words}
        return {"type": _one_of(values, shown), "metavar": "|".join(shown), "nargs": "?", "const": True}
    if words:
        return {"type": _one_of({word: word for word in words}, words), "metavar": "|".join(words)}
    return {"type": kinds[0], "metavar": {int: "N", float: "X", Path: "PATH"}.get(kinds[0], "TEXT")}


def _one_of(values: dict[str, Any], shown: list[str]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if text.lower() not in values:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(shown)}")
        return values[text.lower()]

    return convert


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        name = unknown[0].partition("=")[0]
        known = [option for action in parser._actions for option in action.option_strings]
        raise InputError(f"Unknown flag {name}.{suggest(name, known)}")
    return vars(given)


def _config_as_argv(path: Path) -> list[str]:
    """The file as flags, so that its values pass the same checks."""
    import yaml

    try:
        text = path.read_text(encoding="utf-8-sig")
        # BaseLoader leaves scalars as text: plain YAML would read `save_strategy: no` as a boolean.
        content = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"cannot read it: {error}") from error
    if not isinstance(content, dict):
        raise InputError("it must map flag names to values.")
    return [
        f"--{key}={item}"
        for key, value in content.items()
        if value not in (None, "", "null", "~")
        for item in (value if isinstance(value, list) else [value])
    ]
