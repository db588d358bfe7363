"""`llamaloop generate`, on a tiny model."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from tiny import tiny_model

from llamaloop.cli.generate import main
from llamaloop.errors import InputError, printable
from llamaloop.generate import Decoding, Generator

SHORT = Decoding(max_new_tokens=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model(path := tmp_path_factory.mktemp("model"))
    return path


@pytest.fixture(scope="module")
def generator(folder):
    return Generator.from_pretrained(folder, "float32")


@pytest.fixture
def run(folder, capsys):
    def run(*flags):
        main(["--model_name_or_path", str(folder), "--dtype", "float32", "--max_new_tokens", "8", *map(str, flags)])
        return capsys.readouterr()

    return run


def user(text):
    return [{"role": "user", "content": text}]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ([], user("why")),
        (["--raw"], "why"),
        (["--system", "red"], [{"role": "system", "content": "red"}, *user("why")]),
    ],
)
def test_one_prompt_prints_what_python_returns(run, generator, flags, prompt):
    ((answer,),) = generator.generate([prompt], SHORT)
    printed = run("--prompt", "why", *flags)
    assert printed.out == printable(answer.text) + "\n"
    assert "max_new_tokens" in printed.err
    (line,) = read_lines(run("--prompt", "why", "--json", *flags).out)
    expected = {"text": answer.text, "token_ids": answer.token_ids, "logprobs": answer.logprobs}
    assert line == {"prompt": "why", "completions": [expected | {"finish_reason": "length"}]}


def test_greedy_comes_before_the_samples(run):
    out = run("--prompt", "why", "--with_greedy", "--num_return_sequences", 2, "--seed", 0).out
    assert out.startswith(f"--- greedy ---\n{run('--prompt', 'why').out}--- sample 1 ---\n")
    assert "--- sample 2 ---" in out


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--top_k", 2, "--seed", 0], ["step 8", "top_k", "tokens left"]), (["--num_beams", 2], ["step 8", "finished"])],
)
def test_explain_goes_to_standard_error(run, flags, words):
    explained = run("--prompt", "why", "--explain", *flags)
    assert explained.out == run("--prompt", "why", *flags).out
    assert all(word in explained.err for word in words)


def test_a_file_is_answered_in_order_with_its_fields_kept(run, generator, tmp_path):
    rows = [
        {"prompt": "the cat " * count, "id": f"猫\u2028\x9b{count}", "completions": 1} for count in (9, 1, 30, 4, 2)
    ]
    output = tmp_path / "new" / "out.jsonl"
    assert run("--input", write_rows(tmp_path / "in.jsonl", rows), "--output", output, "--batch_size", 2).out == ""
    text = output.read_text(encoding="utf-8")
    assert "猫" in text and "\x9b" not in text
    for row, line in zip(rows, read_lines(text), strict=True):
        assert line.pop("new_completions")[0]["text"] == generator.generate([user(row["prompt"])], SHORT)[0][0].text
        assert line == row


def test_other_columns_can_be_mapped_and_a_tilde_is_home(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "in.csv").write_text("id,Query\n7,why\n")
    run("--input=~/in.csv", "--output=~/out.jsonl", "--columns", "prompt=query")
    (plain,) = read_lines(run("--prompt", "why", "--json").out)
    expected = {"id": "7", "Query": "why", "completions": plain["completions"]}
    assert read_lines((tmp_path / "out.jsonl").read_text()) == [expected]


def test_no_file_is_overwritten(run, tmp_path):
    source, other = (write_rows(tmp_path / name, [{"prompt": "why"}]) for name in ("in.jsonl", "out.jsonl"))
    for output in (source, other):
        with pytest.raises(InputError, match="already exists"):
            run("--input", source, "--output", output)
        assert read_lines(output.read_text()) == [{"prompt": "why"}]


@pytest.mark.parametrize(("bad", "message"), [("x" * 600, "context"), ("", "prompt"), (7, "prompt")])
def test_a_bad_row_is_named_before_any_work(run, tmp_path, bad, message):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "why"}] * 99 + [{"prompt": bad}])
    with pytest.raises(InputError, match=f"100.*{message}"):
        run("--input", source, "--output", tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_results_are_on_disk_while_later_rows_run(run, tmp_path, monkeypatch):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "why"}, {"prompt": "red"}, {"prompt": "late"}])
    output, on_disk, request = tmp_path / "out.jsonl", [], Generator.request

    def interrupt(ids, logits):
        on_disk.extend(read_lines(output.read_text()))
        raise KeyboardInterrupt

    def last_row_interrupts(self, prompt, decoding, *tools):
        return request(self, prompt, replace(decoding, logits_processor=interrupt if prompt == "late" else None))

    monkeypatch.setattr(Generator, "request", last_row_interrupts)
    with pytest.raises(KeyboardInterrupt):
        run("--input", source, "--output", output, "--batch_size", 1, "--raw")
    assert [line["prompt"] for line in on_disk] == ["why", "red"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--prompt or --input"),
        (["--prompt", "a", "--input", "b"], "--prompt or --input"),
        (["--input", "missing.jsonl"], "missing.jsonl"),
        (["--prompt", ""], "empty"),
        (["--prompt", " ", "--system", "red"], "empty"),
        (["--prompt", "a", "--top_p", 2], "top_p"),
        (["--prompt", "a", "--raw", "--system", "b"], "--system"),
        (["--prompt", "a", "--batch_size", 0], "batch_size"),
        (["--prompt", "a", "--num_beams", 2, "--temperature", 0.7], "num_beams"),
    ],
)
def test_bad_flags_are_named(run, flags, message):
    with pytest.raises(InputError, match=message):
        run(*flags)


@pytest.mark.slow
def test_the_command_starts_without_the_compiler_or_deepspeed(folder):
    code = "import sys; from llamaloop.cli.main import main; main(); print(*sys.modules, file=sys.stderr)"
    flags = ["generate", "--model_name_or_path", folder, "--prompt", "why", "--max_new_tokens", "3", "--json"]
    result = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True, check=True)
    assert len(json.loads(result.stdout)["completions"][0]["token_ids"]) == 3
    assert not {"torch._dynamo", "sympy", "deepspeed"} & set(result.stderr.split())
