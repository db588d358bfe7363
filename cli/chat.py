"""`llamaloop chat`: talk to a model."""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import InputError, notice
from ..flags import parse_flags
from .answers import ModelFlags, print_pieces, report

if TYPE_CHECKING:
    from ..generate import Generator

_HINT = "Ctrl-C stops an answer, /reset starts afresh, and /exit or Ctrl-D leaves."


@dataclass(frozen=True, kw_only=True)
class ChatArguments(ModelFlags):
    """Talk to a model, one line a message. Decoding flags left unset come from the model's generation_config.json."""


class Chat:
    def __init__(self, generator: "Generator", arguments: ChatArguments) -> None:
        self.generator, self.opening, self.decoding = generator, arguments.opening(), arguments.decoding()
        self.conversation = generator.conversation()
        self.turns: list[dict[str, str]] = []
        # A stream does no work until it is read, so this finds faults of the flags before anything is typed.
        generator.stream([*self.opening, {"role": "user", "content": "?"}], self.decoding)

    def answer(self, text: str) -> None:
        turns = self._fitted([*self.turns, {"role": "user", "content": text}])
        stream = self.generator.stream(self.opening + turns, self.decoding, self.conversation)
        try:
            print_pieces(stream)
        finally:
            if stream.text or stream.completion:  # after Ctrl-C, what was shown stays in the conversation
                self.turns = [*turns, {"role": "assistant", "content": stream.text}]
        assert stream.completion is not None
        report(stream.completion, self.generator)

    def _fitted(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """The turns, less the oldest if the context is too full for an answer."""

        def length(start: int) -> int:
            return len(self.generator.encode(self.opening + turns[start:]))

        context = self.generator.context
        newest = self.generator.request(self.opening + turns[-1:], self.decoding)  # refuses a message that cannot fit
        if len(turns) == 1 or length(0) + min(newest.longest, context // 4) <= context:
            return turns
        # Forgetting anything means reading the rest again, so forget enough to last for many turns.
        start = next((start for start in range(2, len(turns), 2) if length(start) <= context // 2), len(turns) - 1)
        notice(f"[the context is full: forgetting the oldest {start} messages]")
        return turns[start:]


def main(argv: Sequence[str]) -> None:
    arguments = parse_flags(ChatArguments, argv, "llamaloop chat")
    chat = Chat(arguments.load(), arguments)
    notice(_HINT)
    for line in _lines():
        if line.strip() == "/exit":
            break
        try:
            if line.strip() == "/reset":
                chat.turns = []
            elif line.strip():
                chat.answer(line)
        except KeyboardInterrupt:
            print(flush=True)
            notice("[stopped]")
        except InputError as error:
            notice(f"error: {error}")


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # bad bytes then spoil one message, not the session
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
    while True:
        try:
            yield input("> " if interactive else "").removeprefix("\ufeff").removesuffix("\r")
        except KeyboardInterrupt:
            notice(f"\n{_HINT}")
        except EOFError:
            return
