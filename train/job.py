"""Everything that is settled, and checked, before the weights load."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..data.chat import ChatTemplate, load_chat_template
from ..data.examples import Examples, prepare_examples
from ..data.tokenizer import Tokenizer, load_tokenizer
from ..errors import InputError, notice, read_json
from ..model.config import read_config
from ..model.hub import find_settings
from ..model.llama import Llama
from ..model.loading import Source, empty_model
from . import folders, ranks
from .arguments import DPOArguments, PretrainArguments, TrainingArguments
from .batches import Batch, Dealer, Split, Step, plan_steps, steps_per_epoch
from .deepspeed_file import read_settings, settle_flags, settle_schedule
from .engine_config import engine_config, training_dtype
from .policy import Policy, choose_policy
from .schedules import Schedule, schedule_from_flags
from .splits import load_splits

# A resumed run must keep these, since they shape the updates or the choice of the best checkpoint.
_FIXED_FLAGS = (
    "task", "seed", "test_size", "learning_rate", "lr_scheduler_type", "min_lr_rate", "warmup_steps", "warmup_ratio",
    "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "train_mode", "loss_type", "beta",
    "label_smoothing", "simpo_gamma", "sft_weight",
)  # fmt: skip


@dataclass(frozen=True)
class Job:
    args: TrainingArguments  # as settled against the DeepSpeed file
    settings_folders: list[Path]
    tokenizer: Tokenizer
    template: ChatTemplate | None
    train: Split
    held_out: Split | None
    policy: Policy
    reference: Policy | None  # DPO's, if it is another model
    dtype: torch.dtype
    engine_config: dict[str, Any]
    dealer: Dealer
    batch_size: int  # examples in an update, over all ranks
    total_steps: int
    schedule: Schedule
    identity: dict[str, Any]  # what makes it this run and no other
    resume_from: Path | None

    def load_model(self) -> Llama:
        model = self.policy.load(self.dtype, self.engine_config)
        model.gradient_checkpointing = self.args.gradient_checkpointing
        return model

    def steps(self, done: int = 0) -> Iterator[Step]:
        return plan_steps(self.train, self.batch_size, self.args.seed, self.total_steps, done)

    def micro_batches(self, step: Step) -> Iterator[Batch]:
        return self.dealer.deal(self.train, step.indices, self.args.per_device_train_batch_size)

    def evaluation_batches(self) -> Iterator[Batch]:
        assert self.held_out is not None
        return self.dealer.deal(self.held_out, self.held_out.indices, self.args.per_device_eval_batch_size)


def prepare_job(args: TrainingArguments) -> Job:
    ranks.join()
    file_settings = read_settings(args.deepspeed)
    args = settle_flags(args, file_settings, ranks.world_size())
    pretraining = args if isinstance(args, PretrainArguments) else None
    reference_name = args.ref_model_name_or_path if isinstance(args, DPOArguments) else None

    model_folders = find_settings(args.model_name_or_path)
    config = read_config(model_folders[-1])
    tokenizer_folders = model_folders
    if pretraining and pretraining.tokenizer_name_or_path:
        tokenizer_folders = find_settings(pretraining.tokenizer_name_or_path)
    reference_folders = find_settings(reference_name) if reference_name else []
    resume_from = ranks.on_main(lambda: folders.find_checkpoint(args))
    ranks.on_main(
        lambda: folders.check_output_dir(args, model_folders + tokenizer_folders + reference_folders, resume_from)
    )
    engine_config(
        file_settings, args, config.hidden_size, trainable=1
    )  # a fault in the file should not wait for the data

    tokenizer = load_tokenizer(tokenizer_folders)
    template = None if pretraining else load_chat_template(model_folders, tokenizer, args.chat_template)

    def prepare(paths: Sequence[str]) -> Examples:
        examples = prepare_examples(paths, args.task, tokenizer, template, args, config.max_position_embeddings)
        if (largest := int(examples.ids.max())) >= config.vocab_size:
            raise InputError(f"The tokenizer gives id {largest}, but the model's vocab_size is {config.vocab_size}.")
        return examples

    train, held_out = load_splits(args, prepare)
    batch_size = ranks.world_size() * args.per_device_train_batch_size * args.gradient_accumulation_steps
    by_epochs = math.ceil(round(args.num_train_epochs * steps_per_epoch(train, batch_size), 6))
    total_steps = args.max_steps if args.max_steps > 0 else max(by_epochs, 1)
    schedule = settle_schedule(schedule_from_flags(args, total_steps), file_settings)

    if pretraining and pretraining.from_scratch:
        policy = Policy(config, source=None, seed=args.seed)
    else:
        policy = choose_policy(args, template.control_ids if template else [])
    reference = _other_reference(reference_name, tokenizer, train) if reference_name else None
    trainable = sum(math.prod(shape) for shape in policy.shapes.values())
    total = sum(p.numel() for p in empty_model(config).parameters()) + (trainable if policy.lora else 0)

    dtype, device = training_dtype(args), ranks.device()
    identity = {name: getattr(args, name) for name in _FIXED_FLAGS if hasattr(args, name)} | {
        "training data": train.examples.fingerprint(),
        "evaluation data": held_out and held_out.examples.fingerprint(),
        "model": ranks.on_main(lambda: _fingerprint(policy)),
        "reference model": reference and ranks.on_main(lambda: _fingerprint(reference)),
        "adapter": policy.lora and dataclasses.asdict(policy.lora),
        "precision": str(dtype).removeprefix("torch."),
        "global batch size": batch_size,
        "DeepSpeed scheduler": {key: value for key, value in file_settings.items() if key.startswith("scheduler")},
    }
    job = Job(
        args=args,
        settings_folders=model_folders,
        tokenizer=tokenizer,
        template=template,
        train=train,
        held_out=held_out,
        policy=policy,
        reference=reference,
        dtype=dtype,
        engine_config=engine_config(file_settings, args, config.hidden_size, trainable),
        dealer=Dealer(
            ranks.rank(),
            ranks.world_size(),
            device,
            args.micro_batch_tokens or (2048 if device.type == "cpu" else 16384),
        ),
        batch_size=batch_size,
        total_steps=total_steps,
        schedule=schedule,
        identity=json.loads(json.dumps(identity)),
        resume_from=resume_from,
    )
    if resume_from is not None:
        ranks.on_each(lambda: _check_same_run(job, resume_from))
    notice(
        f"Training {trainable:,} of {total:,} parameters in {identity['precision']} on {ranks.world_size()} × "
        f"{device.type}: {len(train.indices):,} examples, {batch_size} an update, {total_steps:,} updates."
    )
    return job


def _other_reference(name: str, tokenizer: Tokenizer, train: Split) -> Policy:
    ids = train.examples[0][0][0].tolist()
    source = Source(name)
    same_text = load_tokenizer(find_settings(name)).decode(ids) == tokenizer.decode(ids)
    if not same_text or train.examples.ids.max() >= source.config.vocab_size:
        raise InputError(f"--ref_model_name_or_path {name} has another tokenizer than the model.")
    return Policy(source.config, source)


def _fingerprint(policy: Policy) -> str:
    """Of the contents of its files, so that the model may move."""
    contents = [json.dumps(policy.config.raw, sort_keys=True), *map(folders.checksum, policy.files())]
    return hashlib.sha256(" ".join(contents).encode()).hexdigest()


def _check_same_run(job: Job, checkpoint: Path) -> None:
    saved = read_json(checkpoint / folders.STATE)
    differences = []
    for key, now in job.identity.items():
        if (then := saved["identity"].get(key)) != now:
            is_hash = key.endswith(("data", "model"))
            differences.append(f"the {key} is not the same" if is_hash else f"{key} was {then} and is now {now}")
    if job.total_steps < saved["max_steps"]:
        differences.append(f"the number of steps was {saved['max_steps']} and is now only {job.total_steps}")
    if differences:
        raise InputError(
            f"Cannot resume from {checkpoint}: {'; '.join(differences)}. To start a new run from its weights, "
            "pass it as --model_name_or_path with another --output_dir."
        )
