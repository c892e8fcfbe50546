"""Scores from 0 to 1 for answers that can be nearly right: spans of time, transcripts and estimates."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction

MAX_SPANS = 200
MAX_WORDS = 2000

Span = tuple[float, float]

_TIME = re.compile(r"(?<![\w.:])(?:\d{1,3}:){0,2}\d{1,9}(?:\.\d+)?(?![\d:])")


def read_spans(answer: str) -> list[Span]:
    """Reads pairs of times, in seconds or as 1:30. If any pair is unclear or reversed, there are none."""
    times = [
        sum(float(part) * 60**place for place, part in enumerate(reversed(time.split(":"))))
        for time in _TIME.findall(answer)
    ]
    spans = list(zip(times[::2], times[1::2], strict=False))
    return spans if 2 * len(spans) == len(times) <= 2 * MAX_SPANS and all(a < b for a, b in spans) else []


def written_spans(spans: Sequence[Span]) -> str:
    return ", ".join(f"{start:.10g} to {end:.10g}" for start, end in spans)


def temporal_iou(said: Sequence[Span], truth: Sequence[Span]) -> float:
    """The time that both cover, over the time that either covers."""
    either = _covered([*said, *truth])
    return max(_covered(said) + _covered(truth) - either, 0.0) / either


def _covered(spans: Sequence[Span]) -> float:
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0.0), max(reached, end)
    return total


def spoken_words(text: str) -> list[str]:
    """A transcript's words, without their case and punctuation."""
    return re.findall(r"\w+(?:'\w+)*", unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'"))


def word_error_rate(said: Sequence[str], truth: Sequence[str]) -> float:
    """The fewest insertions, deletions and substitutions that turn one into the other, over the true words, up to 1."""
    if len(said) >= 2 * len(truth):
        return 1.0
    row = list(range(len(truth) + 1))
    for count, word in enumerate(said, start=1):
        before, row = row, [count]
        for at, true in enumerate(truth):
            row.append(min(before[at] + (word != true), before[at + 1] + 1, row[at] + 1))
    return min(row[-1] / len(truth), 1.0)


def relative_error(said: Fraction, truth: Fraction) -> float:
    """|said - truth| / |truth|, up to 1."""
    return float(min(abs(said - truth) / abs(truth), Fraction(1))) if truth else float(said != 0)
