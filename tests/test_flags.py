import pytest

from llamaloop.errors import InputError
from llamaloop.flags import parse_flags
from llamaloop.train.arguments import DPOArguments

REQUIRED = ["--model_name_or_path", "m", "--train_data_path", "a", "b", "--output_dir", "o"]


def parse(*argv):
    return parse_flags(DPOArguments, [*REQUIRED, *map(str, argv)])


def test_the_three_spellings_of_a_switch():
    assert [parse(*words).bf16 for words in ([], ["--bf16"], ["--bf16", "True"], ["--bf16", "false"])] == [
        None,
        True,
        True,
        False,
    ]


def test_lists_aliases_and_defaults_that_depend_on_other_flags():
    args = parse("--evaluation_strategy", "EPOCH", "--test_size=5", "--train_mode", "lora", "--local_rank=0")
    assert (args.train_data_path, args.eval_strategy, args.learning_rate, args.beta) == (["a", "b"], "epoch", 1e-5, 0.1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "\ufeff# mine\r\nlearning_rate: 1e-4\r\nsave_strategy: no\nbf16: true\nseed: 1\nrun_name:"),
        ("a.json", '{\n\t"learning_rate": 1e-4, "save_strategy": "no", "bf16": true, "seed": 1, "run_name": null}'),
    ],
)
def test_a_config_file_holds_the_same_keys_and_flags_override_it(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    args = parse("--seed", 2, "--config", tmp_path / name)
    assert args == parse("--learning_rate=1e-4", "--save_strategy=no", "--bf16", "--seed=2")


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        ("--learning_rte 1", "Did you mean --learning_rate?"),
        ("--model m", "Did you mean --model_name_or_path?"),
        ("--learning 1", "Unknown flag --learning"),
        ("--learning_rate nan", "--learning_rate must be 0 or more"),
        ("--seed x", "--seed"),
        ("--loss_type kto", "sigmoid, ipo"),
        ("--bf16 maybe", "True, False"),
        ("--test_size 1.5", "whole count"),
        ("--save_steps 0", "--save_steps must be above 0"),
        ("--eval_steps 5", "need --test_size"),
        ("--lora_rank 4", "--train_mode lora"),
        ("--loss_type ipo --label_smoothing 0.1", "no meaning"),
        ("--simpo_gamma 1", "needs --loss_type simpo"),
        ("--lr_scheduler_type cosine --min_lr_rate 0.2", "needs cosine_with_min_lr"),
        ("--config absent.yaml", "absent.yaml"),
    ],
)
def test_a_wrong_flag_is_named(argv, named):
    with pytest.raises(InputError) as raised:
        parse(*argv.split())
    assert named in str(raised.value)


def test_missing_flags_are_listed_together():
    with pytest.raises(InputError, match="--model_name_or_path, --train_data_path, --output_dir"):
        parse_flags(DPOArguments, [])
