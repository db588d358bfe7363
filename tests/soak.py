"""Kill a run with SIGKILL again and again, and check that it still ends exactly where an undisturbed run does.

python tests/soak.py --kills 20
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tiny import tiny_model
from training import ENV, REPO, as_argv, assert_same_weights, chats, free_port, metrics, pairs, sharded, write_rows

STEPS_PER_KILL = 6


def start(task, flags, world_size):
    env = ENV | {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, REPO / f"train/{task}.py", *as_argv(flags)]
    ranks = [env | {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"} for rank in range(world_size)]
    return [subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) for env in ranks]


def wait_until(condition, processes):
    while not condition():
        assert all(process.poll() is None for process in processes), "the run ended before it could be killed"
        time.sleep(0.001)


def soak(folder, kills, task="sft", config="zero3", world_size=2, seed=0):
    """Returns the number of kills that left a checkpoint half written."""
    rng, output = random.Random(seed), folder / "killed"
    tiny_model(folder / "model")
    flags = {
        "model_name_or_path": folder / "model",
        "train_data_path": write_rows(folder / "rows.jsonl", chats(11) if task == "sft" else pairs(11)),
        "deepspeed": sharded(config, folder),
        "max_steps": STEPS_PER_KILL * (kills + 1),
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_steps": 2,
        "save_total_limit": 1,
        "resume_from_checkpoint": "auto",
    }
    assert not any(process.wait() for process in start(task, flags | {"output_dir": folder / "calm"}, world_size))

    def steps_logged():
        return (output / "metrics.jsonl").read_text().count("\n") if (output / "metrics.jsonl").exists() else 0

    half_written = 0
    for kill in range(kills):
        processes = start(task, flags | {"output_dir": output}, world_size)
        try:
            target = STEPS_PER_KILL * kill + rng.randint(1, 3)
            wait_until(lambda target=target: steps_logged() >= target, processes)
            if kill % 2 == 0:  # every other kill is aimed at a save
                wait_until((output / ".partial/config.json").exists, processes)
            time.sleep(rng.uniform(0, 0.02 if kill % 2 == 0 else 0.1))
        finally:
            for process in processes:
                process.kill()
                process.wait()
        half_written += (output / ".partial").exists()

    assert not any(process.wait() for process in start(task, flags | {"output_dir": output}, world_size))
    assert_same_weights(folder / "calm", output)
    calm, killed = ([(row["step"], row["loss"]) for row in metrics(run)] for run in (folder / "calm", output))
    assert killed == calm
    return half_written


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--task", choices=["sft", "dpo"], default="sft")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        during_saves = soak(Path(scratch), args.kills, args.task, seed=args.seed)
    print(f"{args.kills} kills, {during_saves} of them during a save: the same weights and losses, bit for bit.")
