import os

# Set before any test imports wandb or starts a process that does.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TOKENIZERS_PARALLELISM": "false"}
