"""`llamaloop generate`: answer one prompt, or a file of them."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, counted, notice, printable
from ..flags import flag, parse_flags
from ..generate import Completion
from .answers import ModelFlags, print_pieces, report

if TYPE_CHECKING:
    from ..generate import Generator
    from ..generate.search import Request

# JSON allows these unescaped, but a terminal obeys some, line splitters break at others, and UTF-8 has no surrogates.
_UNSAFE_IN_A_LINE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class GenerateArguments(ModelFlags):
    """Answer one prompt, or a file of them. Decoding flags left unset come from the model's generation_config.json."""

    prompt: str | None = flag(None, help="One message from the user.")
    input: Path | None = flag(None, help="A file of prompts, one a row.")
    columns: Sequence[str] = flag((), help="Map other column names of --input, as in: prompt=query.")
    output: Path | None = flag(None, help="A new file for the results, as JSON lines. Default: standard output.")
    raw: bool = flag(False, help="Continue the text as it stands, with no chat template.")
    json: bool = flag(False, help="Print a JSON line with token ids, log-probabilities and finish reasons.")
    batch_size: int | None = flag(None, help="The most rows, counting samples and beams, to decode together.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("input", "output"):  # no shell has seen the ~ of a --config file
            if path := getattr(self, name):
                object.__setattr__(self, name, path.expanduser())
        if (self.prompt is None) == (self.input is None):
            raise InputError("Give either --prompt or --input.")
        if self.raw and self.system is not None:
            raise InputError("--raw text has no place for a --system message.")
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"--batch_size must be at least 1, not {self.batch_size}.")
        if self.input is not None and not self.input.exists():
            raise InputError(f"--input {self.input} does not exist.")
        if self.output is not None and self.output.is_file() and self.output.stat().st_size:
            raise InputError(f"--output {self.output} already exists. Remove it, or choose another name.")


def main(argv: Sequence[str]) -> None:
    arguments = parse_flags(GenerateArguments, argv, "llamaloop generate")
    generator = arguments.load()
    generator.max_batch_size = arguments.batch_size or generator.max_batch_size
    if arguments.input is not None:
        _write_results(generator, _file_requests(generator, arguments, arguments.input), arguments.output)
        return
    prompt = _as_prompt([{"role": "user", "content": arguments.prompt}], arguments)
    request = generator.request(prompt, arguments.decoding())
    if arguments.json or arguments.output:
        _write_results(generator, [({"prompt": arguments.prompt}, request)], arguments.output)
    elif request.streams:
        print_pieces(stream := generator.stream(prompt, arguments.decoding()))
        assert stream.completion is not None
        report(stream.completion, generator)
    else:
        _print_several(generator, request)


def _as_prompt(messages: Sequence[Mapping[str, Any]], arguments: GenerateArguments) -> Any:
    if not arguments.raw:
        return messages if any(m["role"] == "system" for m in messages) else [*arguments.opening(), *messages]
    if len(messages) != 1:
        raise InputError("--raw takes one text, and this is a conversation.")
    return messages[0]["content"]


def _file_requests(
    generator: "Generator", arguments: GenerateArguments, path: Path
) -> Iterable[tuple[dict[str, Any], "Request"]]:
    """Each row's fields and request. All rows are checked first, so that a bad one cannot end a long job halfway."""
    from ..data.prompts import read_prompts

    decoding = arguments.decoding()
    generator.request([0], decoding)  # a fault of the flags is not the first row's

    def read() -> Iterator[tuple[dict[str, Any], "Request"]]:
        for row in read_prompts(path, arguments.columns):
            try:
                yield row.fields, generator.request(_as_prompt(row.messages, arguments), decoding, row.tools)
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None

    if not path.is_file():  # a pipe can be read only once
        return list(read())
    notice(f"Answering {counted(sum(1 for _ in read()), 'prompt')}.")
    return read()


def _write_results(
    generator: "Generator", rows: Iterable[tuple[dict[str, Any], "Request"]], output: Path | None
) -> None:
    """One JSON line for each row, flushed at once, so that an interrupted job keeps what it has finished."""
    rows, again = tee(rows)
    if output is not None:
        output.parent.mkdir(parents=True, exist_ok=True)
    with nullcontext(sys.stdout) if output is None else output.open("a", encoding="utf-8") as file:
        for (fields, _), completions in zip(rows, generator.run(request for _, request in again), strict=True):
            key = "completions"
            while key in fields:  # the input may be an earlier run's output
                key = f"new_{key}"
            line = json.dumps(fields | {key: list(map(_as_json, completions))}, ensure_ascii=False, default=str)
            print(_UNSAFE_IN_A_LINE.sub(lambda match: f"\\u{ord(match[0]):04x}", line), file=file, flush=True)


def _as_json(completion: Completion) -> dict[str, Any]:
    return {name: value for name, value in asdict(completion).items() if value is not None}


def _print_several(generator: "Generator", request: "Request") -> None:
    (completions,) = generator.run([request])
    with_greedy = request.settings.asked.with_greedy
    for index, completion in enumerate(completions):
        if completion.score is not None:
            title = f"beam {index + 1}, score {completion.score:.4f}"
        else:
            title = "greedy" if with_greedy and index == 0 else f"sample {index + 1 - with_greedy}"
        if len(completions) > 1:
            print(f"--- {title} ---")
        print(printable(completion.text), flush=True)
        # All beams come from one search, whose steps are shown once.
        report(completion if index == 0 else replace(completion, beam_steps=None), generator)
