import math
from types import SimpleNamespace

import pytest
import textbook
import torch
import trl
from datasets import Dataset
from tiny import tiny_model, tiny_tokenizer
from training import metrics, pairs, write_rows
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from llamaloop.train import losses

# One pair. Its log-ratios are 2 and -3, so h = 5; per token they are 1 and -0.75.
POLICY, REFERENCE, LENGTHS = torch.tensor([[-2.0, -12.0]]), torch.tensor([[-4.0, -9.0]]), torch.tensor([[2, 4]])


def softplus(x):
    return math.log(1 + math.exp(x))


def test_values_worked_out_by_hand():
    odds = (1 / (math.e - 1)) / (1 / (math.e**3 - 1))  # p = 1/e against p = 1/e³
    for loss, expected in [
        (losses.sigmoid_loss(POLICY, REFERENCE, 0.1), 0.474077),
        (losses.sigmoid_loss(POLICY, REFERENCE, 0.1, 0.2), 0.8 * 0.474077 + 0.2 * 0.974077),
        (losses.sigmoid_loss(POLICY, POLICY, 0.1), math.log(2)),
        (losses.ipo_loss(POLICY, REFERENCE, LENGTHS, 0.1), (1.75 - 5) ** 2),
        (losses.hinge_loss(POLICY, REFERENCE, 0.1), 0.5),
        (losses.hinge_loss(POLICY, REFERENCE, 0.3), 0.0),
        (losses.simpo_loss(POLICY, LENGTHS, 2.0, 0.5), softplus(-3.5)),
        (losses.orpo_loss(POLICY, LENGTHS, 0.1), 1 + 0.1 * math.log(1 + 1 / odds)),
    ]:
        assert loss.item() == pytest.approx(expected, abs=1e-6)


def test_sequence_sums():
    sums = losses.sequence_sums(torch.tensor([-1.0, -2, -4, -8, -16, -32, -64]), torch.tensor([2, 1, 1, 3]))
    assert sums.tolist() == [[-3, -4], [-8, -112]]
    assert losses.sequence_sums(torch.zeros(0), torch.zeros(0, dtype=torch.long)).shape == (0, 2)


def test_orpo_stays_finite_when_an_answer_is_certain():
    policy = torch.tensor([[0.0, -3.0], [-3.0, 0.0]], requires_grad=True)
    loss = losses.orpo_loss(policy, torch.ones(2, 2), 0.1)
    assert loss.isfinite().all() and torch.autograd.grad(loss.sum(), policy)[0].isfinite().all()


@pytest.mark.parametrize("seed", range(3))
def test_the_reference_free_losses_match_trl(seed):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 50, (16, 2))
    means = -3 * torch.rand(16, 2) - 0.01
    cpu = SimpleNamespace(device="cpu")
    trainer = SimpleNamespace(
        accelerator=cpu, loss_type="simpo", alpha=0.0, beta=2.0, simpo_gamma=0.7, label_smoothing=0.1
    )
    torch.testing.assert_close(
        losses.simpo_loss(means * lengths, lengths, 2.0, 0.7, 0.1), CPOTrainer.cpo_loss(trainer, *means.T)[0]
    )
    odds_term = ORPOTrainer.odds_ratio_loss(trainer, *means.T)[0]
    torch.testing.assert_close(losses.orpo_loss(means * lengths, lengths, 2.0), -means[:, 0] - odds_term)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "ipo"}, {"loss_type": "ipo"}),
        ({"loss_type": "hinge"}, {"loss_type": "hinge"}),
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    ],
)
def test_the_first_step_against_another_reference_matches_trl(two_ranks, flags, model, tmp_path, ours, theirs):
    rows, reference = pairs(4), tiny_model(tmp_path / "reference", "llama_tied", seed=1)
    run = flags("dpo", 2, train_data_path=write_rows(tmp_path / "four.jsonl", rows), deepspeed="zero3", **ours)
    two_ranks.run("dpo", run | {"ref_model_name_or_path": tmp_path / "reference", "max_steps": 1, "beta": 0.3})

    # TRL would also score the newline after the end-of-turn token, so it gets the text that we score.
    def as_text(pair):
        prompt = tiny_tokenizer().apply_chat_template(pair["chosen"][:-1], tokenize=False, add_generation_prompt=True)
        return {"prompt": prompt} | {side: pair[side][-1]["content"] + "<|im_end|>" for side in pair}

    config = trl.DPOConfig(
        tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        beta=0.3,
        max_steps=1,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        **theirs,
    )
    data = Dataset.from_list([as_text(pair) for pair in rows])
    trainer = trl.DPOTrainer(model, reference, config, train_dataset=data, processing_class=tiny_tokenizer())
    trainer.train()
    names = {
        "loss": "loss",
        "grad_norm": "grad_norm",
        "accuracy": "rewards/accuracies",
        "margin": "rewards/margins",
        "chosen_reward": "rewards/chosen",
        "rejected_reward": "rewards/rejected",
        "chosen_logprob": "logps/chosen",
        "rejected_logprob": "logps/rejected",
    }
    expected = {name: trainer.state.log_history[0][key] for name, key in names.items()}
    textbook.assert_follows(metrics(run["output_dir"]), [expected], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss_type", ["simpo", "orpo"])
def test_the_reference_free_losses_train_and_score_no_reference(one_rank, flags, model, rows, loss_type):
    def loss(model, batch):
        scored = [[textbook.token_logprobs(model, pair[side], True) for side in pair] for pair in batch]
        means = torch.stack([torch.stack([logprobs.mean() for logprobs in pair]) for pair in scored])
        return (
            losses.simpo_loss(means, 1, 2.0, 0.5) if loss_type == "simpo" else losses.orpo_loss(means, 1, 0.1)
        ).mean()

    run = flags("dpo", loss_type=loss_type)
    assert one_rank.run("dpo", run, ["count_scored_pairs"]).seen == []
    textbook.assert_follows(metrics(run["output_dir"]), textbook.train(model, rows["dpo"], loss))
