"""Scores a prediction with no judge: by how well it matches the truth, and by rule-based verifiers."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import chain

from worldloop.envs.tools.faults import Listing, faults_shown, is_fault_instruction
from worldloop.records.values import find
from worldloop.runs.report.diffs import matching_lines
from worldloop.worldmodel.changes import changed_lines_f1
from worldloop.worldmodel.domains import as_json, leaves, strings_in
from worldloop.worldmodel.prompting import INSTRUCTION_TITLE, Question, split_outcome

_METADATA = re.compile(
    r"(?P<uuid>\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b)"
    r"|(?P<time>\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z| ?[+-]\d\d:?\d\d)?"
    r"|\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?"
    r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d\d? \d\d:\d\d(?::\d\d)?"
    r"|\b\d\d:\d\d:\d\d(?:\.\d+)?\b|\b1[5-9]\d{8}(?:\d{3}|\.\d+)?\b)"
    r"|(?P<duration>\b(?:\d+m)?\d+\.\d+ ?(?:ms|s|seconds?)\b|\b\d+ ?ms\b)"
    r"|(?P<pid>(?:(?<=\b[Pp][Ii][Dd][ =:])|(?<=\b[Pp][Ii][Dd]: )|(?<=^\[\d\] ))\d+\b)"
    r"|(?P<id>\b0x[0-9a-f]{6,}\b|\b(?=[0-9a-f]{0,63}\d)(?=[0-9a-f]{0,63}[a-f])[0-9a-f]{7,64}\b"
    r"|(?<=[a-z]_)(?=[A-Za-z]{0,63}\d)[A-Za-z0-9]{12,64}\b)",
    re.MULTILINE,
)
_LONGEST_PREFIX = 32  # words of a line that earn credit on their own

Line = tuple[str, ...]

VERIFIERS = ("syntax", "controllability", "error_handling", "long_range")

_ERROR = re.compile(
    r"\A\W*(?:\w{1,30} )?(?:error|exception|failed|fatal)\b|^Traceback \(most recent"
    r"|(?:exit|return) ?code\W{0,4}-?[1-9]|: (?:command not found|no such file or directory|permission denied)",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class Match:
    """Three scores that extra text cannot raise. `exact` ignores only trailing spaces and outer blank lines."""

    exact: float
    ignoring_metadata: float
    similarity: float

    @property
    def score(self) -> float:
        return (self.exact + self.ignoring_metadata + self.similarity) / 3


def measure(question: Question, prediction: str) -> dict[str, float]:
    """Returns every score that needs no judge."""
    found = match(question, prediction)
    output = question.domain.output(question.actions[-1], prediction)
    return {
        **asdict(found),
        "judge_free": found.score,
        **verify(question, prediction),
        **output_scores(question, "exact", same(output, question.output)),
        **({} if question.output.strip() else {"silent_exact": found.exact}),
        **(_change_scores(question, prediction) if question.domain.screen else {}),
    }


def _change_scores(question: Question, prediction: str) -> dict[str, float]:
    """Saying that nothing changes is exact on some turns, and scores 0 on the changed lines of all the others."""
    (said, _), (truth, _) = split_outcome(prediction), split_outcome(question.truth)
    changed = changed_lines_f1(question.before, said, truth)
    return {"unchanged_baseline": float(same(question.before, truth))} | (
        {} if changed is None else {"changed_lines": changed}
    )


def output_scores(question: Question, name: str, right: bool) -> dict[str, float]:
    """Returns a score only for a turn that has output, and again if that output is state-dependent."""
    groups = ["output", *(["state_dependent"] if question.writer else [])] if question.output.strip() else []
    return {f"{group}_{name}": float(right) for group in groups}


def match(question: Question, prediction: str) -> Match:
    context = "\n".join([question.system, *question.prompts, *question.responses, *chain(*question.examples)])
    # A time or an id that the model was shown is no longer metadata: it has to be copied.
    pinned = {text for text in {found[0] for found in _METADATA.finditer(question.truth)} if text in context}
    structured = as_json(question.truth) is not None

    def masked(text: str) -> str:
        return _METADATA.sub(lambda found: found[0] if found[0] in pinned else f"<{found.lastgroup}>", text)

    @cache
    def lines(text: str) -> list[Line]:
        if not structured:
            return [tuple(line.split()) for line in masked(text).splitlines() if line.strip()]
        paths = [] if (value := as_json(text)) is None else leaves(value)
        return [(*map(repr, path), *masked(json.dumps(leaf, ensure_ascii=False)).split()) for path, leaf in paths]

    def similarity() -> float:
        found, expected = (lines(question.domain.output(question.actions[-1], t)) for t in (prediction, question.truth))
        if question.domain.screen:
            before = lines(question.before)
            found, expected = _changes(before, found, expected), _changes(before, expected, found)
        return _similarity(found, expected)

    exact = same(prediction, question.truth)
    return Match(
        exact=float(exact),
        ignoring_metadata=float(exact or lines(prediction) == lines(question.truth)),
        similarity=1.0 if exact else similarity(),
    )


def same(one: str, other: str) -> bool:
    return _trimmed(one) == _trimmed(other)


def holds_output(question: Question, prediction: str) -> bool:
    """Whether the true output's lines appear together in the prediction, whatever its spacing or wrapping.

    It is for baselines only. Padding costs nothing here, so it must never be a reward.
    """

    def plain(text: str) -> str:
        bare = (" ".join(line.strip("`*\"' \t").split()) for line in text.splitlines())
        return "\n{}\n".format("\n".join(filter(None, bare)))

    readings = [prediction, *strings_in(re.sub(r"```\w*", "", prediction))]
    return any(plain(question.output) in plain(reading) for reading in readings)


def _trimmed(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.splitlines()).strip("\n")


def _changes(before: Sequence[Line], after: Sequence[Line], other: Sequence[Line]) -> list[Line]:
    """Returns the lines that `after` adds, and those that it removes although `other` keeps them.

    So neither copying a screen's background nor leaving out what vanished scores anything. Lines count only whole,
    or else any words that were added to the right line would earn most of its credit.
    """
    old, new, kept = (Counter(map(" ".join, side)) for side in (before, after, other))
    return [
        *((f"+{line}",) for line in (new - old).elements()),
        *((f"-{line}",) for line in ((old & kept) - new).elements()),
    ]


def _similarity(found: Sequence[Line], expected: Sequence[Line]) -> float:
    """Returns the mean of two F1 scores: over whole lines in order, and over the ways that lines begin."""
    if not found or not expected:
        return float(found == expected)
    in_order = 2 * len(list(matching_lines(found, expected))) / (len(found) + len(expected))
    ours, theirs = Counter(_beginnings(found)), Counter(_beginnings(expected))
    return (in_order + 2 * (ours & theirs).total() / (ours.total() + theirs.total())) / 2


def _beginnings(lines: Sequence[Line]) -> Iterable[Hashable]:
    return (line[:end] for line in lines for end in range(1, min(len(line), _LONGEST_PREFIX) + 1))


def verify(question: Question, prediction: str) -> dict[str, float]:
    """Returns 0 or 1 for each verifier that applies. `no_false_fault` catches a model that always fails."""
    action, truth = question.actions[-1], question.output
    said = question.domain.output(action, prediction)
    found = {"syntax": question.domain.has_valid_syntax(prediction, question.truth)}
    if faults := faults_shown(truth):
        same_size = len(Listing.of(said).items) == len(Listing.of(truth).items)
        found["controllability"] = faults_shown(said) == faults and same_size
    elif is_error(truth):
        found["error_handling"] = is_error(said) and not faults_shown(said)
    else:
        found["no_false_fault"] = not is_error(said) and not faults_shown(said)
    if not faults and _is_instructed_in_words(question):
        found["controllability"] = bool(match(question, prediction).ignoring_metadata)
    if (recalled := _long_range(question, said)) is not None:
        found["long_range"] = recalled
    return {name: float(holds) for name, holds in found.items()}


def is_error(observation: str) -> bool:
    if isinstance(value := as_json(observation), dict):
        flagged = any(find(value, key) for key in ("error", "errors", "isError", "is_error"))
        return flagged or value.get("success") is False or str(value.get("status")).lower() in ("error", "failed")
    return value is None and _ERROR.search(observation) is not None


def _is_instructed_in_words(question: Question) -> bool:
    """Whether the turn has an instruction other than a fault's, which may leave no mark to test."""
    own = question.instruction and not is_fault_instruction(question.instruction)
    return bool(own) or f"\n# {INSTRUCTION_TITLE}\n" in question.system


def _long_range(question: Question, said: str) -> bool | None:
    """Whether it shows what an action wrote two or more turns ago, and nothing else that those turns wrote."""
    if len(question.actions) < 3:
        return None
    earlier = set().union(*map(_values, question.actions[:-2]))
    near = [question.before, *question.actions[-2:]]
    written = earlier.difference(*map(_values, near))
    due = written & _values(question.output)
    if not due - set(re.findall(r"\w+", question.system.lower())):
        return None
    return written & _values(said) == due


def _values(text: str) -> set[str]:
    """Returns the text's words and numbers. Of JSON, only those in values count."""
    value = as_json(text)
    texts = [text] if value is None else [str(leaf) for _, leaf in leaves(value)]
    return {word for one in texts for word in re.findall(r"\w{2,}", one.lower())}
