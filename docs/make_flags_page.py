"""Writes flags.md from the flags themselves: python docs/make_flags_page.py"""

from pathlib import Path

from llamaloop.cli.merge import MergeArguments
from llamaloop.flags import build_parser
from llamaloop.train.arguments import DPOArguments, PretrainArguments, SFTArguments

INTRODUCTION = """# Flags

`train/sft.py`, `train/dpo.py` and `train/pretrain.py` take the same flags as `llamaloop sft`, `dpo` and `pretrain`.
`--bf16`, `--bf16 True` and `--bf16 False` all parse, as does every such switch. The flags of `generate` and `chat` are
in [python-api.md](python-api.md), and those of `inspect` in [data.md](data.md).
[make_flags_page.py](make_flags_page.py) writes this page.
"""
SECTIONS = {"Training": SFTArguments, "DPO only": DPOArguments, "Pretraining only": PretrainArguments}


def rows(schema: type) -> list[str]:
    actions = [action for action in build_parser(schema)._actions if action.dest != "help"]
    cells = [(", ".join(f"`{name}`" for name in a.option_strings), f"`{a.metavar}`", a.help % {}) for a in actions]
    return ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]


def page() -> str:
    parts = [INTRODUCTION]
    for title, schema in (SECTIONS | {"`llamaloop merge`": MergeArguments}).items():
        own = [row for row in rows(schema) if schema is SFTArguments or row not in rows(SFTArguments)]
        parts.append("\n".join([f"## {title}\n", "| Flag | Value | Meaning |", "|---|---|---|", *own, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page())
