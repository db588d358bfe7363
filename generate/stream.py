"""An answer as it is written."""

from collections.abc import Iterator

from .completion import Completion
from .engine import Conversation
from .search import Search
from .text import settled


class Stream(Iterator[str]):
    """Pieces of text that join to `completion.text`, and never end inside a character."""

    def __init__(self, conversation: Conversation, search: Search) -> None:
        self._conversation, self._search = conversation, search
        self.text = ""  # the pieces so far

    def __next__(self) -> str:
        search = self._search
        while search.live:
            self._conversation.step(search)
            # Tokens are never decoded alone: a character can span several, and a space can depend on its neighbour.
            stops = search.request.settings.asked.stop
            text = settled(search.live[0].text(), stops) if search.live else search.finished[0].text()
            if piece := text[len(self.text) :]:
                self.text += piece
                return piece
        raise StopIteration

    @property
    def completion(self) -> Completion | None:
        """The whole answer, once the stream has ended."""
        return None if self._search.live else self._search.completions()[0]
