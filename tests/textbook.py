"""SFT and DPO as a textbook has them: transformers' model, one sequence at a time, and torch's own AdamW."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from tiny import tiny_tokenizer


def encode(chat, last_only=False):
    """ChatML ids and labels, in which each answer and its end-of-turn token count."""
    ids, labels = [], []
    for message in chat:
        scored = message["role"] == "assistant" and (not last_only or message is chat[-1])
        pieces = [
            (f"<|im_start|>{message['role']}\n", False),
            (f"{message['content']}<|im_end|>", scored),
            ("\n", False),
        ]
        for text, supervised in pieces:
            piece = tiny_tokenizer()(text).input_ids
            ids += piece
            labels += piece if supervised else [-100] * len(piece)
    return torch.tensor(ids), torch.tensor(labels)


def token_logprobs(model, chat, last_only=False):
    ids, labels = encode(chat, last_only)
    logprobs = -F.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none")
    return logprobs[labels[1:] != -100]


def sft_loss(model, chats):
    return -torch.cat([token_logprobs(model, chat) for chat in chats]).mean()


def dpo_loss(reference, beta=0.1, sft_weight=0.0):
    reference = copy.deepcopy(reference).requires_grad_(False)

    def log_ratio(model, chat):
        return token_logprobs(model, chat, True).sum() - token_logprobs(reference, chat, True).sum()

    def loss(model, pairs):
        margins = torch.stack([log_ratio(model, pair["chosen"]) - log_ratio(model, pair["rejected"]) for pair in pairs])
        chosen = torch.cat([token_logprobs(model, pair["chosen"], True) for pair in pairs])
        return -F.logsigmoid(beta * margins).mean() - sft_weight * chosen.mean()

    return loss


# What `train` does, as flags. The clip is low enough to bite, and epsilon high enough that Adam does not turn
# rounding noise in a vanishing gradient into a full-sized step.
FLAGS = {
    "learning_rate": 2e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "weight_decay": 0.1,
    "max_grad_norm": 0.8,
    "adam_epsilon": 1e-5,
    "num_train_epochs": 2,
    "seed": 7,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
}


def train(model, rows, loss_of, batch_size=4):
    """Train `model` in place, and return each step's loss, gradient norm and learning rate."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for p in trained.values() if p.ndim > 1], "weight_decay": FLAGS["weight_decay"]},
        {"params": [p for p in trained.values() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, FLAGS["learning_rate"], eps=FLAGS["adam_epsilon"])
    orders = [np.random.RandomState([FLAGS["seed"], epoch]).permutation(len(rows)) for epoch in range(2)]
    batches = [order[start : start + batch_size] for order in orders for start in range(0, len(rows), batch_size)]
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, FLAGS["warmup_steps"], len(batches))
    history = []
    for batch in batches:
        loss = loss_of(model, [rows[index] for index in batch])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), FLAGS["max_grad_norm"])
        history.append({"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": scheduler.get_last_lr()[0]})
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return history


def assert_follows(rows, history, rtol=1e-4):
    ours = [{key: row[key] for key in history[0]} for row in rows]
    torch.testing.assert_close(ours, history, rtol=rtol, atol=1e-7)
