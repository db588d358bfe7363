"""Whether DPO learns what TRL's does, given the same tokens and settings. Prints a Markdown table.

python benchmarks/quality.py --pairs FILE [--seeds 3]

TRL has fp32 weights under bf16 autocast, which matches our precision. Each side shuffles its own way.
"""

import argparse
import tempfile
from pathlib import Path

from harness import copy_rows, row, table, train

PEER = "tuned+masters+eager"
FLAGS = {"model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "learning_rate": 1e-5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=Path, required=True, help="The first 64 are trained on, the next 64 held out.")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        flags = FLAGS | {
            "train_data_path": copy_rows(args.pairs, Path(scratch) / "train.jsonl", 0, 64),
            "eval_data_path": copy_rows(args.pairs, Path(scratch) / "held_out.jsonl", 64, 64),
        }
        table("DPO, held out", "Seed", "Reward accuracy", "Margin", "Loss")
        for seed in range(args.seeds):
            ours, theirs = (train("dpo", flags | {"seed": seed}, side) for side in (None, PEER))
            row("llamaloop", str(seed), *(f"{ours[f'eval_{key}']:.3f}" for key in ("accuracy", "margin", "loss")))
            keys = ("rewards/accuracies", "rewards/margins", "loss")
            row("TRL", str(seed), *(f"{theirs[f'eval_{key}']:.3f}" for key in keys))


if __name__ == "__main__":
    main()
