"""Interleaved rounds, and the table that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

T = TypeVar("T")

HEAD = "| Work | Purser | Beside | | Ratio | Goal | Met |\n|---|---|---|---|---|---|---|"


def interleave(rounds: int, *contenders: Callable[[], T]) -> list[list[T]]:
    """Each contender's results. Each goes first as often as the others."""
    results: list[list[T]] = [[] for _ in contenders]
    for first in range(rounds):
        for turn in range(len(contenders)):
            which = (first + turn) % len(contenders)
            results[which].append(contenders[which]())
    return results


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass
class Row:
    work: str
    unit: str
    ours: Sequence[float]
    peer: str
    theirs: Sequence[float]
    at_most: float | None = None
    at_least: float | None = None

    def __str__(self) -> str:
        ratio = median(self.ours) / median(self.theirs)
        if self.at_most is not None:
            goal, met = f"≤ {self.at_most:.2g}", "yes" if ratio <= self.at_most else "**no**"
        elif self.at_least is not None:
            goal, met = f"≥ {self.at_least:.2g}", "yes" if ratio >= self.at_least else "**no**"
        else:
            goal, met = "", ""
        ours, theirs = self.spread(self.ours), self.spread(self.theirs)
        return f"| {self.work} | {ours} | {self.peer} | {theirs} | {ratio:.2f} | {goal} | {met} |"

    def spread(self, values: Sequence[float]) -> str:
        middle = f"{figure(median(values))} {self.unit}"
        return f"{middle} ({figure(min(values))}–{figure(max(values))})" if values[1:] else middle
