"""Prepared examples as a few flat arrays: five bytes a token, whatever the number of examples."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import read_json
from .chat import Encoded
from .report import Report

_ARRAYS = ("ids", "supervised", "offsets", "supervised_counts")


@dataclass(eq=False)
class Examples:
    ids: NDArray[np.int32]  # (tokens,) every sequence, end to end
    supervised: NDArray[np.bool_]  # (tokens,)
    offsets: NDArray[np.int64]  # (sequences + 1,) where each sequence starts
    supervised_counts: NDArray[np.int64]  # (examples,)
    report: Report

    @classmethod
    def collect(cls, examples: Iterable[Sequence[Encoded]], report: Report) -> "Examples":
        # An `array` grows in place, where joining numpy chunks at the end would hold everything twice.
        ids, supervised, offsets, counts = array("i"), bytearray(), array("q", [0]), array("q")
        for sequences in examples:
            start = len(ids)
            for sequence in sequences:
                ids.fromlist(sequence.ids)
                supervised += bytes(sequence.supervised)
                supervised[offsets[-1]] = False  # nothing comes before the first token to predict it
                offsets.append(len(ids))
            counts.append(supervised.count(True, start))
        return cls(
            np.asarray(ids), np.frombuffer(supervised, np.bool_), np.asarray(offsets), np.asarray(counts), report
        )

    def __len__(self) -> int:
        return len(self.supervised_counts)

    def __getitem__(self, index: int) -> list[tuple[NDArray[np.int32], NDArray[np.bool_]]]:
        """The (ids, supervised) of each whole sequence of an example: one, or for a pair chosen and then rejected."""
        first = range(len(self))[index] * self._sequences_each
        bounds = self.offsets[first : first + self._sequences_each + 1].tolist()
        return [(self.ids[start:end], self.supervised[start:end]) for start, end in pairwise(bounds)]

    @property
    def _sequences_each(self) -> int:
        return (len(self.offsets) - 1) // len(self)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The tokens of each example, summed over its sequences."""
        return np.diff(self.offsets[:: self._sequences_each])

    @property
    def counts(self) -> dict[str, int]:
        return self.report.counts(len(self))

    def summary(self) -> str:
        return self.report.summary(len(self))

    def fingerprint(self) -> str:
        """A hash that changes with any id, mask or boundary, and with nothing else."""
        digest = hashlib.sha256()
        for name in _ARRAYS:
            digest.update(getattr(self, name).data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _ARRAYS:
            np.save(folder / f"{name}.npy", getattr(self, name))
        (folder / "report.json").write_text(json.dumps(asdict(self.report)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Examples":
        """Map the arrays, so that all the ranks of a host share one copy."""
        arrays = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _ARRAYS}
        return cls(**arrays, report=Report(**read_json(folder / "report.json")))
