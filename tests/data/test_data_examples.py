import json
import random
import tracemalloc

import numpy as np
import pytest
from data_helpers import chat, learned, prepare, random_text, template_of, tokenizer_of, write_rows

from llamaloop.data.examples import Examples
from llamaloop.data.options import DataOptions
from llamaloop.errors import InputError


def prompt_length(messages):
    return len(template_of("bytes").encode(messages, add_generation_prompt=True).ids)


@pytest.mark.parametrize(("room", "text", "cut"), [(2, "ab", 1), (4, "abcd", 1), (5, "abcd<|im_end|>", 0)])
def test_a_cut_answer_gets_no_end_of_turn_token(tmp_path, room, text, cut):
    path = write_rows(tmp_path / "a.jsonl", {"messages": chat("q", "abcd")})
    examples = prepare(path, max_len=prompt_length(chat("q")) + room)
    assert (learned(*examples[0][0]), examples.counts["cut"]) == (text, cut)


def test_a_prompt_that_fills_max_len_is_dropped_with_its_line(tmp_path):
    short, long = {"messages": chat("q", "a")}, {"messages": chat("q" * 100, "a")}
    examples = prepare(write_rows(tmp_path / "a.jsonl", short, long), max_len=50)
    assert examples.counts == {"rows": 2, "kept": 1, "cut": 0, "dropped": 1, "dropped_too_long": 1}
    assert examples.summary().endswith("a.jsonl line 2")
    with pytest.raises(InputError, match=r"(?s)Nothing to train on.*the prompt alone fills max_len"):
        prepare(write_rows(tmp_path / "a.jsonl", long), max_len=50)


def test_max_len_defaults_to_the_context_up_to_4096_and_cannot_pass_it():
    assert [DataOptions().length_limit(context) for context in (512, 131072)] == [512, 4096]
    assert DataOptions(max_len=8000).length_limit(8192) == 8000
    with pytest.raises(InputError, match="more than the model's context of 512"):
        DataOptions(max_len=513).length_limit(512)
    with pytest.raises(InputError, match="at least 2"):
        DataOptions(max_len=0)


def test_a_long_pair_loses_as_few_old_turns_as_it_can_and_keeps_its_system_turn(tmp_path):
    texts = ["q1", "a1", "q2", "a2", "q3", "a3", "q4"]
    path = write_rows(tmp_path / "a.jsonl", {"prompt": chat(*texts, system="S"), "chosen": "y", "rejected": "nooo"})
    for start in (2, 4, 6):
        prompt = template_of("bytes").encode(chat(*texts[start:], system="S"), add_generation_prompt=True).ids
        for spare in (0, 3):
            examples = prepare(path, "dpo", max_len=len(prompt) + len("nooo") + 1 + spare)
            assert [ids[~supervised].tolist() for ids, supervised in examples[0]] == [prompt, prompt]
            assert learned(*examples[0][1]) == "nooo<|im_end|>"
            assert examples.counts["cut_oldest_turns"] == 1


def test_pairs_of_any_length_fit_share_their_prompt_and_differ(tmp_path):
    rng = random.Random(0)
    rows = [
        {"prompt": chat(*(random_text(rng) for _ in range(rng.choice([1, 3, 7]))), system=rng.choice([None, "S"]))}
        | {side: "same start " + random_text(rng) for side in ("chosen", "rejected")}
        for _ in range(150)
    ]
    path, seen = write_rows(tmp_path / "a.jsonl", *rows), set()
    for max_len in (45, 70, 150):
        examples = prepare(path, "dpo", max_len=max_len)
        assert examples.counts["kept"] + examples.counts["dropped"] == len(rows)
        seen |= examples.counts.keys()
        for index in range(len(examples)):
            (chosen, chosen_mask), (rejected, rejected_mask) = examples[index]
            assert max(len(chosen), len(rejected)) <= max_len
            assert chosen[~chosen_mask].tolist() == rejected[~rejected_mask].tolist()
            assert chosen_mask[-1] and rejected_mask[-1] and chosen.tolist() != rejected.tolist()
            assert examples.lengths[index] == len(chosen) + len(rejected)
            assert examples.supervised_counts[index] == chosen_mask.sum() + rejected_mask.sum()
    assert {"dropped_identical", "dropped_too_long", "cut_oldest_turns"} <= seen


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(("pieces", "max_len"), [(1, 2), (20, 3), (20, 7), (20, 4096), (5000, 512)])
def test_a_document_is_split_so_that_every_token_is_a_target_once(tmp_path, kind, pieces, max_len):
    rng, tokenizer = random.Random(pieces), tokenizer_of(kind)
    text = "".join(random_text(rng, ["<|endoftext|>", "</s>"]) for _ in range(pieces))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    examples = prepare(tmp_path / "a.txt", "pretrain", kind, max_len=max_len)
    document = [*tokenizer.encode_document(text), tokenizer.eos_id]
    assert examples.ids[examples.supervised].tolist() == document[1:]
    assert [examples[index][0][0][0] for index in range(len(examples))] == document[: -1 : max_len - 1]
    assert examples.lengths.max() <= max_len and examples.supervised_counts.min() > 0
    as_row = prepare(write_rows(tmp_path / "a.jsonl", {"text": text}, {"text": " "}), "pretrain", kind, max_len=max_len)
    assert as_row.fingerprint() == examples.fingerprint()
    assert as_row.counts["dropped_empty"] == 1


def test_saved_examples_are_mapped_and_equal(tmp_path):
    rows = [{"prompt": "q", "chosen": "a" * n, "rejected": "a"} for n in (1, 2, 3)]
    examples = prepare(write_rows(tmp_path / "a.jsonl", *rows), "dpo")
    examples.save(tmp_path / "cache")
    loaded = Examples.load(tmp_path / "cache")
    assert isinstance(loaded.ids.base, np.memmap)
    assert (loaded.fingerprint(), loaded.summary()) == (examples.fingerprint(), examples.summary())
    assert json.loads(json.dumps(loaded.counts)) == examples.counts
    assert [learned(*chosen) for chosen, _ in loaded] == ["aa<|im_end|>", "aaa<|im_end|>"]


def test_the_fingerprint_sees_ids_and_masks(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"messages": chat("q", "a", "r", "b")})
    other = write_rows(tmp_path / "b.jsonl", {"messages": chat("q", "a", "r", "c")})
    assert len({e.fingerprint() for e in (prepare(path), prepare(path, last_answer_only=True), prepare(other))}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
def test_memory_grows_by_at_most_eight_bytes_a_token(tmp_path, name):
    def peak_and_tokens(count):
        rows = [{"prompt": f"{n}?", "response": f"{n} " + "some words " * 100} for n in range(count)]
        if name == "a.jsonl":
            write_rows(tmp_path / name, *rows)
        else:
            (tmp_path / name).write_text("Text" * (name == "a.txt") + json.dumps(rows))
        tracemalloc.start()
        tokens = len(prepare(tmp_path / name, kind="tiktoken").ids)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, tokens])

    template_of("tiktoken", None)  # loaded before the measurement
    memory, tokens = peak_and_tokens(5000) - peak_and_tokens(1500)
    assert 0 < memory / tokens <= 8
