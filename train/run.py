"""The housekeeping around a training loop: resuming, logging, evaluating, saving, and stopping when told to."""

import json
import math
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from types import FrameType
from typing import Any

import torch

from ..errors import InputError, notice
from . import folders, ranks
from .arguments import Interval
from .batches import Batch, Step
from .checkpoints import Progress, export_model, load_checkpoint, save_checkpoint, trained_weights
from .job import Job
from .metrics import Reporter, Row, Scores, draw_curves, mean_over_ranks
from .optimizer_state import Engine, OptimizerState

# fp16 finds its loss scale by overflowing, up to 17 times at the start. In other dtypes a skip is never routine.
MAX_SKIPS_IN_A_ROW, MAX_FP16_SKIPS_IN_A_ROW = 5, 25


class Run:
    def __init__(self, job: Job, engine: Engine, score: Callable[[Batch], Scores], seconds_spent: float = 0.0) -> None:
        """`score` serves evaluation. `seconds_spent` is work that counts as training time, such as DPO's reference."""
        self.job, self.args, self.engine, self.score = job, job.args, engine, score
        self.state = OptimizerState(engine)
        if job.resume_from is not None:
            self.progress = load_checkpoint(job, self.state, job.resume_from)
            notice(f"Resuming from {job.resume_from}.")
        else:
            self.progress = Progress(job.total_steps, identity=job.identity, wandb_id=secrets.token_hex(6))
            if job.dtype != torch.float32:  # DeepSpeed made its masters from weights that were already rounded
                self.state.put(job.policy.tensor)
        self.progress.seconds += seconds_spent

        self.reporter: Reporter | None = None
        ranks.on_main(self._open_output)
        self.stop_signal = 0
        self.old_handlers = {
            number: signal.signal(number, self._note_signal) for number in (signal.SIGINT, signal.SIGTERM)
        }

    def _open_output(self) -> None:
        folders.begin_output_dir(self.args, self.job.resume_from)
        progress = self.progress
        assert progress.wandb_id is not None
        self.reporter = Reporter(
            self.args, progress.log_history, progress.global_step, progress.max_steps, progress.wandb_id
        )

    def _note_signal(self, number: int, _: FrameType | None) -> None:
        self.stop_signal = self.stop_signal or number  # Ctrl-C comes twice, the second time as the launcher's SIGTERM

    def steps(self) -> Iterator[Step]:
        """The steps that are still to do."""
        self.engine.train()
        self.clock_origin = time.perf_counter() - self.progress.seconds
        for step in self.job.steps(self.progress.global_step):
            # Dropout then depends on the step and the rank alone, and a checkpoint needs no random state.
            torch.manual_seed(hash((self.args.seed, step.number, ranks.rank())))
            self.step_started = time.perf_counter()
            yield step

    def end_step(self, step: Step, scores: list[Scores]) -> None:
        """Call after engine.step(), with the scores of this rank's micro-batches."""
        progress, is_last = self.progress, step.number == self.job.total_steps
        self._record(step, mean_over_ranks(scores))
        if progress.unlogged and (step.number % self.args.logging_steps == 0 or is_last):
            self._log_training()

        is_best = False
        eval_steps = self.args.eval_steps or self.args.logging_steps
        if self.job.held_out is not None and (is_last or _is_due(step, self.args.eval_strategy, eval_steps)):
            is_best = self._evaluate()
        # The launcher signals its ranks one after another, so they must agree to stop.
        signals = ranks.add_up({"sum": torch.tensor(self.stop_signal), "ranks": torch.tensor(self.stop_signal > 0)})
        stopping = signals["ranks"] > 0 and not is_last
        save_due = _is_due(step, self.args.save_strategy, self.args.save_steps) or (
            is_last and self.args.save_strategy != "no"
        )
        # While steps are being skipped, the checkpoints from before the trouble are the ones to keep.
        if stopping or is_best or (save_due and not progress.skipped_in_a_row):
            save_checkpoint(self.job, self.state, progress)
        if stopping:
            self._close()
            notice(f"Stopped and saved at step {step.number}. --resume_from_checkpoint True goes on from there.")
            raise SystemExit(128 + round(signals["sum"] / signals["ranks"]))

    def _record(self, step: Step, means: dict[str, float]) -> None:
        progress, now = self.progress, time.perf_counter()
        progress.global_step, progress.epoch, progress.seconds = step.number, step.epoch, now - self.clock_origin
        progress.tokens += step.tokens
        grad_norm, seconds = float(self.engine.get_global_grad_norm()), now - self.step_started
        if self.reporter:
            self.reporter.advance(means["loss"], step.tokens / seconds)
        if self.engine.was_step_applied() and math.isfinite(grad_norm):
            progress.updates, progress.skipped_in_a_row = progress.updates + 1, 0
            progress.loss_sum += means["loss"]
            progress.unlogged.append(means | {"grad_norm": grad_norm, "tokens": step.tokens, "seconds": seconds})
            return
        progress.skipped_in_a_row += 1
        self._log({"skipped": True}, f"Step {step.number} was skipped: its gradient is not finite.")
        limit = MAX_FP16_SKIPS_IN_A_ROW if self.job.dtype == torch.float16 else MAX_SKIPS_IN_A_ROW
        if progress.skipped_in_a_row >= min(limit, self.job.total_steps):
            self._close()
            raise InputError(
                f"{progress.skipped_in_a_row} steps in a row had a gradient that is not finite. Earlier checkpoints "
                "are intact. Try a lower --learning_rate, or bf16 in place of fp16."
            )

    def _log_training(self) -> None:
        """Means over the steps since the last row, but the latest step's gradient norm and rate, as Trainer does."""
        steps, self.progress.unlogged = self.progress.unlogged, []
        means = {name: fmean(step[name] for step in steps) for name in steps[0]}
        speed = means.pop("tokens") / means.pop("seconds")
        rate = self.engine.optimizer.param_groups[0]["lr"]
        self._log(means | {"grad_norm": steps[-1]["grad_norm"], "learning_rate": rate, "tokens_per_second": speed})

    def _log(self, values: Row, message: str | None = None) -> None:
        row = {"step": self.progress.global_step, "epoch": self.progress.epoch} | values
        self.progress.log_history.append(row)
        if self.reporter:
            self.reporter.log(row)
            if message:
                self.reporter.say(message)

    def _evaluate(self) -> bool:
        """Log an evaluation, and say whether it is the best one so far that must be kept."""
        self.engine.eval()
        with torch.no_grad():
            means = mean_over_ranks(map(self.score, self.job.evaluation_batches()))
        self.engine.train()
        if self.args.task != "dpo":
            means["perplexity"] = torch.tensor(means["loss"], dtype=torch.float64).exp().item()  # inf on overflow
        summary = ", ".join(f"{name} {value:.4f}" for name, value in means.items())
        self._log(
            {f"eval_{name}": value for name, value in means.items()},
            f"Step {self.progress.global_step}: held-out {summary}",
        )

        if not self.args.load_best_model_at_end:
            return False
        progress, metric = self.progress, self.args.metric_for_best_model.removeprefix("eval_")
        sign = 1 if metric == "accuracy" else -1
        to_beat = (
            self._evaluation_at(progress.best_global_step)[f"eval_{metric}"]
            if self._best_checkpoint()
            else -sign * math.inf
        )
        is_best = sign * means[metric] > sign * to_beat
        if is_best:
            progress.best_metric, progress.best_global_step = means[metric], progress.global_step
        return is_best

    def _evaluation_at(self, step: int | None) -> Row:
        row = next(row for row in self.progress.log_history if row["step"] == step and "eval_loss" in row)
        return {name: value for name, value in row.items() if name.startswith("eval_")}

    def _best_checkpoint(self) -> Path | None:
        """It may lie where the run was resumed from."""
        places = [self.args.output_dir, *([self.job.resume_from.parent] if self.job.resume_from else [])]
        paths = [place / f"checkpoint-{self.progress.best_global_step}" for place in places]
        return ranks.on_main(lambda: next(filter(Path.is_dir, paths), None))

    def finish(self) -> None:
        """Export the model, and write and print the results."""
        job, progress = self.job, self.progress
        if job.held_out is not None and not any(
            row["step"] == progress.global_step and "eval_loss" in row for row in progress.log_history
        ):
            self._evaluate()
        self._close()
        exported_step, fetch = progress.global_step, self.state.get
        best = self._best_checkpoint() if self.args.load_best_model_at_end else None
        if best is not None and progress.best_global_step not in (None, exported_step):
            if reason := ranks.on_main(lambda: folders.damage(best)):
                raise InputError(f"Cannot export the best checkpoint, {best}: {reason}.")
            notice(f"Exporting the best checkpoint, {best}.")
            exported_step, fetch = progress.best_global_step, trained_weights(job, best)
        export_model(job, fetch)
        ranks.on_main(lambda: self._write_results(exported_step))
        for number, handler in self.old_handlers.items():
            signal.signal(number, handler)

    def _write_results(self, exported_step: int) -> None:
        job, progress, folder = self.job, self.progress, self.args.output_dir
        results: dict[str, dict[str, Any]] = {}
        results["train"] = {
            "epoch": progress.epoch,
            "train_loss": progress.loss_sum / progress.updates,
            "train_samples": len(job.train.indices),
            "train_runtime": progress.seconds,
            "train_tokens": progress.tokens,
            "train_tokens_per_second": progress.tokens / progress.seconds,
            "train_data": job.train.examples.counts,
        }
        if job.held_out is not None:
            results["eval"] = self._evaluation_at(exported_step) | {"eval_samples": len(job.held_out.indices)}
            if "eval_perplexity" in results["eval"]:
                results["eval"]["perplexity"] = results["eval"].pop("eval_perplexity")
            if self.args.eval_data_path:
                results["eval"]["eval_data"] = job.held_out.examples.counts
        results["all"] = results["train"] | results.get("eval", {})
        for name, values in results.items():
            (folder / f"{name}_results.json").write_text(json.dumps(values, indent=2) + "\n")
        draw_curves(progress.log_history, folder / "curves.png")
        progress.write(folder)  # last, since it marks the run as finished
        print(json.dumps(results["all"]), flush=True)

    def _close(self) -> None:
        if self.reporter:
            self.reporter.close()


def _is_due(step: Step, strategy: Interval | None, every: int) -> bool:
    return (strategy == "steps" and step.number % every == 0) or (strategy == "epoch" and step.epoch.is_integer())
