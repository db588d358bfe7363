"""From files to examples: read a row, know its shape, choose what is learned, encode in batches, fit `max_len`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from io import StringIO
from itertools import chain, islice
from pathlib import Path

from ..errors import InputError
from .arrays import Examples
from .chat import ChatTemplate, Encoded, Piece, encode_pieces, leaves_text_out
from .files import find_files, read_rows
from .fitting import (
    Dropped,
    answer_end,
    check_pair,
    cut,
    drop_oldest_turns,
    select_answers,
    select_pair,
    split_document,
)
from .lines import Row
from .messages import Chat
from .options import DataOptions, Task
from .report import MAX_FAULTS, Report
from .shapes import Document, Fields, Pair, parse_row
from .tokenizer import Tokenizer, in_batches, in_blocks

__all__ = ["Examples", "Task", "guess_task", "prepare_examples"]

_TASKS: dict[type, tuple[Task, str]] = {
    Chat: ("sft", "a conversation"),
    Pair: ("dpo", "a preference pair"),
    Document: ("pretrain", "plain text"),
}


def prepare_examples(
    paths: Sequence[str | Path],
    task: Task,
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    options: DataOptions,
    context_length: int,
) -> Examples:
    """Every example that these files hold for `task`, with a report of the rows that were cut or dropped."""
    report = Report(options.length_limit(context_length))
    files = find_files(paths, wants_text=task == "pretrain")
    rows = (row for file in files for row in read_rows(file, options.column_names()))
    examples = Examples.collect(_Encoder(task, tokenizer, template, options, report).encode(rows), report)
    if not len(examples):
        raise InputError(f"Nothing to train on in {', '.join(map(str, paths))}. {examples.summary()}")
    return examples


def guess_task(paths: Sequence[str | Path], options: DataOptions) -> Task:
    """The task that the first well-formed row suits."""
    names = options.column_names()
    with redirect_stderr(StringIO()):  # any notice comes again when the files are read in earnest
        files = find_files(paths)
        if not all(file.is_file() for file in files):
            raise InputError("A pipe can be read only once, so pass --task.")
        for row in islice((row for file in files for row in read_rows(file, names)), 1000):
            with suppress(InputError):
                return _TASKS[type(parse_row(Fields(row.value, names)))][0]
    return "sft"


@dataclass
class _Pending:
    """A row that waits for its batch to be encoded."""

    where: str
    record: Chat | Pair | Document
    sequences: list[list[Piece]]  # none for a text file, which is encoded as it is read

    def characters(self) -> int:
        return sum(len(piece) for pieces in self.sequences for piece, _ in pieces if isinstance(piece, str))


@dataclass
class _Encoder:
    task: Task
    tokenizer: Tokenizer
    template: ChatTemplate | None
    options: DataOptions
    report: Report

    def encode(self, rows: Iterable[Row]) -> Iterator[list[Encoded]]:
        """The sequences of each example, in the order of the rows."""
        for batch in in_batches(self._parse(rows), _Pending.characters):
            encoded = iter(encode_pieces(self.tokenizer, [pieces for row in batch for pieces in row.sequences]))
            for row in batch:
                sequences = list(islice(encoded, len(row.sequences)))
                try:
                    if isinstance(row.record, Document):
                        yield from self._split(row.where, row.record, sequences)
                    else:
                        yield self._fit(row.where, row.record, sequences)
                except Dropped as reason:
                    self.report.note(reason.args[0], row.where)

    def _parse(self, rows: Iterable[Row]) -> Iterator[_Pending]:
        report, names, strict = self.report, self.options.column_names(), not self.options.skip_invalid_rows
        for row in rows:
            report.rows += 1
            try:
                if row.fault:
                    raise InputError(row.fault)
                pending = self._render(row.where, Fields(row.value, names))
                if not (strict and report.faults):  # the run will stop: only look for more faults to list
                    yield pending
            except Dropped as reason:
                report.note(reason.args[0], row.where)
            except _WrongTask as error:
                if strict:
                    raise InputError(f"{row.where}: {error}") from None
                report.note_fault(row.where, str(error))
            except InputError as error:
                if isinstance(row.value, Path):  # a whole text file cannot be skipped as one bad row
                    raise
                report.note_fault(row.where, str(error))
                if strict and len(report.faults) == MAX_FAULTS:
                    break
        if strict:
            report.raise_faults()

    def _render(self, where: str, fields: Fields) -> _Pending:
        record = parse_row(fields, prefer_text=self.task == "pretrain")
        task, kind = _TASKS[type(record)]
        if task != self.task and (task, self.task) != ("pretrain", "sft"):
            raise _WrongTask(f"this is {kind}, which train/{task}.py (llamaloop {task}) takes, not {self.task}.")
        self.report.note_shape(fields.used, fields.unused())
        if isinstance(record, Document):
            if not any(part.strip() for part in record.parts()):
                raise Dropped("dropped_empty")
            text = record.source
            stops = [self.tokenizer.control_texts[id] for id in self.template.stop_ids] if self.template else []
            if isinstance(text, str) and any(stop in text for stop in stops):
                self.report.note("rendered_chat", where)
            return _Pending(
                where, record, [[(self.tokenizer.with_first_space(text), True)]] if isinstance(text, str) else []
            )
        assert self.template is not None, "conversations need a chat template"
        last_only = self.options.last_answer_only
        selected = select_pair(record, last_only) if isinstance(record, Pair) else select_answers(record, last_only)
        sequences = [self.template.to_pieces(chat) for chat in _chats(selected)]
        if any(len(a.messages) < len(b.messages) for a, b in zip(_chats(selected), _chats(record), strict=True)):
            self.report.note("trailing_turns_removed", where)
        if any(map(leaves_text_out, _chats(selected), sequences)):
            self.report.note("text_left_out", where)
        return _Pending(where, selected, sequences)

    def _fit(self, where: str, record: Chat | Pair, sequences: list[Encoded]) -> list[Encoded]:
        max_len = self.report.max_len
        if isinstance(record, Chat) and len(sequences[0].ids) <= max_len:
            return sequences
        too_long = max(map(answer_end, sequences)) > max_len
        shortened = None
        if too_long and isinstance(record, Pair) and self.template:
            shortened = drop_oldest_turns(record, self.template, max_len)
        sequences = [cut(sequence, max_len) for sequence in shortened or sequences]
        if isinstance(record, Pair):
            check_pair(*sequences)
        if too_long:
            self.report.note("cut", where)
        if shortened:
            self.report.note("cut_oldest_turns", where)
        return sequences

    def _split(self, where: str, document: Document, encoded: list[Encoded]) -> Iterator[list[Encoded]]:
        tokenizer = self.tokenizer
        body = [encoded[0].ids] if encoded else self._encode_file(document)
        runs = chain([tokenizer.leading_ids], body, [] if tokenizer.eos_id is None else [[tokenizer.eos_id]])
        index = -1
        for index, window in enumerate(split_document(runs, self.report.max_len)):
            if index == 1:
                self.report.note("split", where)
            yield [window]
        if index < 0:  # one token, with no BOS before it and no EOS after it
            raise Dropped("dropped_empty")

    def _encode_file(self, document: Document) -> Iterator[list[int]]:
        blocks = in_blocks(document.parts())
        for batch in in_batches(chain([self.tokenizer.with_first_space(next(blocks))], blocks), len):
            yield from self.tokenizer.encode_texts(batch)


class _WrongTask(Exception):
    """Said once, and not for each of ten rows."""


def _chats(record: Chat | Pair) -> list[Chat]:
    return [record] if isinstance(record, Chat) else [record.chosen, record.rejected]
