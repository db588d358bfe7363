"""Stop texts, and how much of an unfinished answer is safe to show."""

from collections.abc import Sequence


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    """The text before the first of the stop texts."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def settled(text: str, stops: Sequence[str]) -> str:
    """The part of an unfinished answer that later tokens cannot change.

    A character whose bytes have not all come decodes as U+FFFD, and the last few characters may grow into a stop text.
    """
    text = text.rstrip("\ufffd")
    held = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(held, default=0)]
