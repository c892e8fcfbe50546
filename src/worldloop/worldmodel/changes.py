"""A screen written as the lines in which it differs from the one before, and the screen rebuilt from those."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

UNCHANGED = "(no change)"
WHOLE = "(new screen)"

_MAX_LINES = 2000  # beyond which a screen is written whole, since matching takes quadratic time


def write_changes(before: str, after: str) -> str:
    """Lines that go have `-` and lines that come have `+`. A line with `=` stays, and only marks the place.

    Where that is no shorter than the screen, it is `WHOLE` and then the screen.
    """
    old, new, whole = before.splitlines(), after.splitlines(), f"{WHOLE}\n{after}"
    if old == new:
        return UNCHANGED
    if not old or max(len(old), len(new)) > _MAX_LINES:
        return whole
    written = "\n".join(_edits(old, new))
    return written if len(written) < len(whole) else whole


def apply_changes(before: str, written: str) -> str:
    """Each `-` or `=` line is the next one with that text. One that is not there is ignored, as is any other text."""
    first, _, rest = written.lstrip("\n").partition("\n")
    if first.strip() == WHOLE:
        return rest
    old, new, place = before.splitlines(), list[str](), 0
    bare = [line.rstrip() for line in old]
    for line in written.splitlines():
        mark, text = line[:1], line[2:]
        if mark == "+":
            new.append(text)
        elif mark in ("-", "=") and text.rstrip() in bare[place:]:
            found = bare.index(text.rstrip(), place)
            new += old[place : found + (mark == "=")]
            place = found + 1
    return "\n".join([*new, *old[place:]])


def changed_lines_f1(before: str, prediction: str, truth: str) -> float | None:
    """2 h / (2 h + e), for h new lines that are right, and e lines that are missing or spare. None if nothing changes.

    Leaving out a line that has vanished earns nothing, or else an empty screen would score well.
    """
    old, said, true = (
        Counter(filter(None, map(str.rstrip, text.splitlines()))) for text in (before, prediction, truth)
    )
    if old == true:
        return None
    hits, errors = ((said & true) - old).total(), (said - true).total() + (true - said).total()
    return 2 * hits / (2 * hits + errors) if errors else 1.0


def _edits(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    bare, place = [line.rstrip() for line in old], 0
    for kind, start, stop, new_start, new_stop in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "equal":
            continue
        # An insertion follows the line before it. Earlier lines with the same text have to be passed first.
        aim = start - (kind == "insert")
        while place <= aim and (found := bare.index(bare[aim], place)) < start:
            yield f"= {old[found]}"
            place = found + 1
        yield from (f"- {line}" for line in old[start:stop])
        yield from (f"+ {line}" for line in new[new_start:new_stop])
        place = stop
