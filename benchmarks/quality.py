"""Whether we learn what TRL learns, given the same tokens, mask and settings. Prints Markdown tables.

python benchmarks/quality.py [--chats FILE] [--pairs FILE] [--seeds 0 1 2]

TRL has fp32 weights under bf16 autocast, which matches our precision. Each side shuffles its own way.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from harness import REPO, row, table, train

sys.path.append(str(REPO / "examples"))
import base_to_chat as recipe

PEER = "tuned+masters+eager"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=Path, help="Run TRL's side of the SFT in examples/base_to_chat.py.")
    parser.add_argument("--pairs", type=Path, help="Run DPO on both sides, from the instruction-tuned model.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    # With these precisions on a CPU, TRL's heap can otherwise fragment past 19 GB.
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="64", LRU_CACHE_CAPACITY="1", MALLOC_MMAP_THRESHOLD_=str(2**21))
    with tempfile.TemporaryDirectory() as scratch:
        if args.chats:
            flags = recipe.sft_flags(args.chats, Path(scratch)) | {"model_name_or_path": recipe.BASE}
            results = train("sft", flags, PEER)
            print(f"TRL's held-out SFT loss, as a mean over tokens: {results['eval_token_loss']:.4f}", flush=True)
        if args.pairs:
            flags = recipe.split(args.pairs, Path(scratch) / "pairs", 64, 64)
            flags |= {"model_name_or_path": f"{recipe.BASE}-Instruct", "learning_rate": 1e-5}
            table("DPO, held out", "Seed", "Reward accuracy", "Margin", "Loss")
            for seed in args.seeds:
                ours, theirs = (train("dpo", flags | {"seed": seed}, side) for side in (None, PEER))
                row("llamaloop", str(seed), *(f"{ours[f'eval_{key}']:.3f}" for key in ("accuracy", "margin", "loss")))
                keys = ("rewards/accuracies", "rewards/margins", "loss")
                row("TRL", str(seed), *(f"{theirs[f'eval_{key}']:.3f}" for key in keys))


if __name__ == "__main__":
    main()
