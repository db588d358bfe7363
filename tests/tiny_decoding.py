"""What the decoding tests share: random prompts, transformers' answers, and a way to dictate an answer."""

import math

import numpy as np
import torch
from tiny import tiny_model

from llamaloop.generate import Generator


def tiny_pair(folder, family="llama", dtype="float32", **settings):
    """Our generator and transformers' model, on the same random weights."""
    oracle = tiny_model(folder, family, **settings)
    return Generator.from_pretrained(folder, dtype, "cpu"), oracle


def random_prompts(*lengths, seed=0):
    """Prompts that hold no stop token."""
    random = np.random.default_rng(seed)
    return [random.integers(3, 311, length).tolist() for length in lengths]


def oracle_answers(oracle, prompt, stop_ids=(2,), **settings):
    """transformers' ids for each answer, up to its stop token, and the beams' scores."""
    output = oracle.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        eos_token_id=list(stop_ids),
        pad_token_id=stop_ids[0],
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    rows = output.sequences[:, len(prompt) :].tolist()
    answers = [row[: next((n for n, id in enumerate(row, 1) if id in stop_ids), None)] for row in rows]
    return answers, output.sequences_scores.tolist() if "sequences_scores" in output else None


@torch.no_grad()
def oracle_logprobs(oracle, prompt, answer):
    """Teacher forcing, with no cache: the log-probability of each token of the answer."""
    logits = oracle(torch.tensor([[*prompt, *answer]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].tolist()


def dictate(prompt, answer):
    """A logits processor that allows only this answer."""

    def processor(ids, logits):
        return torch.full_like(logits, -math.inf).index_fill(0, torch.tensor(answer[len(ids) - len(prompt)]), 0)

    return processor
