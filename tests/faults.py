"""Things that go wrong, or are watched, inside a rank during one command. Tests name them to `Ranks.run`."""

import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from deepspeed.accelerator import get_accelerator

from llamaloop.model import loading
from llamaloop.train import policy, reference
from llamaloop.train.job import Job
from llamaloop.train.run import Run


@contextmanager
def _before_steps(action):
    real = Run.steps

    def steps(run):
        for step in real(run):
            action(run, step)
            yield step

    with patch.object(Run, "steps", steps):
        yield


def sigterm_during_step(number, rank=0):
    def send(run, step):
        if step.number == number and os.environ["RANK"] == str(rank):
            os.kill(os.getpid(), signal.SIGTERM)

    return _before_steps(send)


@contextmanager
def source_removed_at_the_first_pass():
    real = Job.micro_batches

    def micro_batches(job, step):
        torch.distributed.barrier()
        shutil.rmtree(job.args.model_name_or_path, ignore_errors=True)
        return real(job, step)

    with patch.object(Job, "micro_batches", micro_batches):
        yield


@contextmanager
def infinite_gradient_at(*numbers):
    poisoned = []

    def poison(module, inputs, outputs):
        if poisoned[-1] and outputs[0].requires_grad:
            return outputs[0] * torch.inf, outputs[1]

    def arm(run, step):
        if not poisoned:
            run.engine.module.lm_head.register_forward_hook(poison)
        poisoned.append(step.number in numbers and os.environ["RANK"] == "0")

    with _before_steps(arm):
        yield


@contextmanager
def full_disk_from_step(number):
    """Adam's first moment is then written to /dev/full, whose writes fail as a full disk's do."""
    real, full = Path.open, []

    def open_(path, mode="r", *args, **kwargs):
        doomed = full and path.name == "exp_avg.safetensors" and "w" in mode
        return real(Path("/dev/full") if doomed else path, mode, *args, **kwargs)

    with _before_steps(lambda _, step: step.number >= number and full.append(step)), patch.object(Path, "open", open_):
        yield


@contextmanager
def fp16_device(stop_at=None):
    """DeepSpeed refuses fp16 on most CPUs as slow, but computes it correctly."""
    with patch.object(type(get_accelerator()), "is_fp16_supported", lambda self: True), sigterm_during_step(stop_at):
        yield


@contextmanager
def broken_wandb(method):
    import wandb

    with patch.object(wandb if method == "init" else wandb.Run, method, side_effect=RuntimeError("out of order")):
        yield


@contextmanager
def wandb_without_a_login():
    """Only our own question of which mode is wanted is answered "online". The client itself stays offline."""
    import wandb

    with (
        patch.object(wandb, "setup", return_value=SimpleNamespace(settings=SimpleNamespace(mode="online"))),
        patch.object(wandb, "login", return_value=False) as login,
        patch.object(wandb, "init", wraps=wandb.init) as init,
    ):
        seen = {}
        yield seen
        seen |= {"prompt": login.call_args.kwargs["prompt"], "mode": init.call_args.kwargs["mode"]}


@contextmanager
def count_scored_pairs():
    seen, real = [], reference.sequence_sums

    def counting(logprobs, lengths):
        seen.append(len(lengths) // 2)
        return real(logprobs, lengths)

    with patch.object(reference, "sequence_sums", counting):
        yield seen


@contextmanager
def watch_whole_tensors():
    """The most parameter elements that were whole on this rank at once, while loading and while saving."""
    seen, models = {"loading": 0, "saving": 0}, []
    real_fill, real_write = loading.fill, policy.Policy.write

    def watching(phase, fetch):
        def watched(name):
            tensor = fetch(name)
            whole = sum(p.numel() for p in models[-1].parameters() if not p.is_meta)
            seen[phase] = max(seen[phase], whole + tensor.numel())
            return tensor

        return watched

    def fill(model, fetch, *args):
        models.append(model)
        real_fill(model, watching("loading", fetch), *args)

    def write(self, folder, dtype, fetch):
        real_write(self, folder, dtype, watching("saving", fetch))

    with patch.object(policy, "fill", fill), patch.object(policy.Policy, "write", write):
        yield seen
