"""The order in which a rank ran a sharded model's blocks, as text that the ranks can compare and an error can quote."""

from __future__ import annotations

import itertools
from collections.abc import Sequence


class BlockRecord:
    """Append a block's index to `ran` before its forward pass, and to `reduced` before its gradients are reduced."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.ran: list[int] = []
        self.reduced: list[int] = []

    def take(self) -> dict[str, str]:
        """Return what has happened since the last call, as values that must match at a sync point."""
        ran, reduced = self._describe(self.ran), self._describe(self.reduced)
        self.ran, self.reduced = [], []
        return {"the blocks that ran": ran, "the blocks of the backward pass": reduced}

    def _describe(self, indices: list[int]) -> str:
        """Return the blocks' names, shortened as in "blocks.0 to blocks.11 (4 times)"."""
        runs: list[list[int]] = []
        for index in indices:
            run = runs[-1] if runs else []
            if run and abs(index - run[-1]) == 1 and index not in run[-2:]:
                run.append(index)
            else:
                runs.append([index])
        texts = (" to ".join(self.names[index] for index in dict.fromkeys((run[0], run[-1]))) for run in runs)
        repeats = [(text, len(list(group))) for text, group in itertools.groupby(texts)]
        return ", ".join(text if count == 1 else f"{text} ({count} times)" for text, count in repeats) or "none"
