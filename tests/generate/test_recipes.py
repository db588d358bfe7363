"""The recipes in examples/."""

import runpy
from pathlib import Path

import pytest
from tiny import tiny_model

from llamaloop.generate import Completion, Generator


def recipe(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_the_vote_counts_the_last_number_of_each_finished_sample(tmp_path, monkeypatch, capsys):
    tiny_model(tmp_path)
    finished = ["greedy says 7", "7, so 1,200.", "1200.0", "-7", "pages 3-7", "no idea"]
    answers = [Completion(text, [], [], "stop") for text in finished] + [Completion("7", [], [], "length")] * 3
    monkeypatch.setattr(Generator, "generate", lambda *_: [answers])
    recipe("majority_vote")["main"]("why", str(tmp_path))
    assert capsys.readouterr().out.endswith("Votes: 1200 (2), -7 (1), 7 (1)\nMajority: 1200\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "titles"), [("majority_vote", ["Greedy:", "Votes:"]), ("self_refine", ["Draft:", "Feedback:", "Rewrite:"])]
)
def test_a_recipe_runs(tmp_path, capsys, name, titles):
    tiny_model(tmp_path, max_position_embeddings=2048)
    recipe(name)["main"]("why", str(tmp_path))
    out = capsys.readouterr().out
    assert all(title in out for title in titles)
