"""Whole commands, from process start to exit, for the costs that tokens/s leaves out. Prints a Markdown table.

python benchmarks/commands.py --chats FILE
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import copy_rows, row, spread, table


def seconds(*words: object) -> float:
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("llamaloop"), *map(str, words)], capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    model = ["--model_name_or_path", args.model]
    table("Command", "Seconds")
    for command in ("sft", "generate", "inspect"):
        row(f"`{command} --help`", spread([seconds(command, "--help") for _ in range(5)]))
    row("`inspect`", spread([seconds("inspect", *model, "--train_data_path", args.chats) for _ in range(5)]))

    with tempfile.TemporaryDirectory() as scratch:
        few, held_out = (copy_rows(args.chats, Path(scratch) / f"{count}.jsonl", 72, count) for count in (1, 96))
        sft = ["sft", *model, "--train_data_path", few, "--output_dir", f"{scratch}/run", "--overwrite_output_dir"]
        cases = {
            "`sft`: start, one update on one row, export": ["--max_steps=1", "--save_strategy=no"],
            "The same, evaluating 96 rows": ["--max_steps=1", "--save_strategy=no", "--eval_data_path", held_out],
            "The same as the first, saving a checkpoint": ["--max_steps=1"],
            "Resuming it for one more update": ["--max_steps=2", "--save_strategy=no", "--resume_from_checkpoint=True"],
        }
        for title, flags in cases.items():
            row(title, spread([seconds(*sft, *flags) for _ in range(2)]))


if __name__ == "__main__":
    main()
