"""What a `Decoding` accepts, and how it combines with the model's generation_config.json."""

import math

import pytest

from llamaloop.errors import InputError
from llamaloop.generate import Decoding
from llamaloop.generate.decoding import resolve

LLAMA3 = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": None}


@pytest.mark.parametrize(
    ("asked", "model", "expected"),
    [
        ({}, {}, {"do_sample": False, "top_k": 0, "max_new_tokens": 512}),
        ({}, LLAMA3, {"do_sample": True, "temperature": 0.6, "top_p": 0.9}),
        ({"top_p": 0.5}, LLAMA3, {"temperature": 0.6, "top_p": 0.5}),
        ({"top_k": 5}, {"num_beams": 4}, {"do_sample": True, "num_beams": 1}),
        ({"num_return_sequences": 2}, {}, {"do_sample": True}),
        ({"do_sample": False, "top_p": 0.5}, LLAMA3, {"do_sample": False}),
        ({"temperature": 0}, LLAMA3, {"do_sample": False}),
        ({"num_beams": 3}, LLAMA3, {"do_sample": False, "num_beams": 3}),
        ({"num_beams": 3, "temperature": 0}, {}, {"do_sample": False, "num_beams": 3}),
        ({"min_new_tokens": 600}, {}, {"max_new_tokens": 600}),
        ({"stop": "END"}, {"repetition_penalty": 1.05}, {"repetition_penalty": 1.05}),
    ],
)
def test_the_user_wins_and_the_model_fills_in(asked, model, expected):
    settings = resolve(Decoding(**asked), model)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    "asked",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_p": 1.1},
        {"top_k": 2.5},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"max_new_tokens": 0},
        {"num_beams": 10**6},
        {"length_penalty": math.inf},
        {"early_stopping": "soon"},
        {"do_sample": "False"},
        {"seed": -1},
        {"stop": [""]},
        {"min_new_tokens": 5, "max_new_tokens": 4},
        {"num_beams": 2, "top_p": 0.9},
        {"num_beams": 2, "num_return_sequences": 3},
        {"num_return_sequences": 2, "do_sample": False},
        {"with_greedy": True, "temperature": 0},
    ],
)
def test_a_bad_setting_or_combination_is_named(asked):
    with pytest.raises(InputError, match=next(iter(asked))):
        resolve(Decoding(**asked), {})


def test_a_bad_setting_of_the_model_is_blamed_on_it_and_can_be_overridden():
    with pytest.raises(InputError, match=r"generation_config\.json: top_p"):
        resolve(Decoding(), {"top_p": 7})
    assert resolve(Decoding(top_p=0.7), {"top_p": 7}).top_p == 0.7
