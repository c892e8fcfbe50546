"""The words that the report marks, which stand in angle brackets here."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worldloop.runs.report.beliefs import marked_belief
from worldloop.runs.report.diffs import diff, with_marks


def written(pieces):
    return "".join(f"<{text}>" if index % 2 else text for index, text in enumerate(pieces))


def plain(text):
    return re.sub("[<>]", "", text)


@pytest.mark.parametrize(
    ("said", "truth"),
    [
        ("goal: above left; hole: below <left>", "hole: below <right>; goal: above left"),
        ("holes: below right, <same row> left", "holes: <above> left, below right"),
        ("hole: above left, <above left>", "hole: above left"),
        ("hole: <above left>; goal: <below right>", "hole: <below right>; goal: <above left>"),
        ("The goal is above me.", "hole: <below left>; goal: above <right>"),
        ("I am <left> of the goal.", "goal: same row <left>"),
        ("The goal is <Northeast>, and no hole is below.", "goal: above <left>"),
        ("One box is above, and one box is <right>.", "boxes: above same column, same row <left>"),
        ("Goal [3, 3]. Player (0,1). Hole <(1, 1)>", "player: (0, 1); hole: <(1, 2)>; goal: (3, 3)"),
        ("P<O>\n<_>G", "P <_>\n<O> G"),
        ("the door is <open>", "The door is <locked>."),
        ("", "goal: <above left>"),
    ],
)
def test_only_the_words_that_make_a_belief_wrong_are_marked(said, truth):
    assert [*map(written, marked_belief(plain(said), plain(truth), 0.5, {}))] == [said, truth]


def test_a_kind_that_the_board_lacks_and_another_word_for_a_kind_are_understood():
    marks = marked_belief("star: above left; pit: below", "goal: above left", 0.7, {"goal": ["star"], "hole": ["pit"]})
    assert [*map(written, marks)] == ["star: above left; pit: <below>", "goal: above left"]


def test_other_words_with_the_full_score_are_not_marked():
    assert marked_belief("It is shut.", "The door is locked.", 1.0, {}) == (["It is shut."], ["The door is locked."])


@pytest.mark.parametrize(
    ("prediction", "truth"),
    [
        ('{"id": <7>, "ok": true}', '{"id": <8>, "ok": true}'),
        ("<one>\n\nb <two three>", "b <four>"),
        ("a< >b", "a<  >b"),
        ("\N{GRINNING FACE} 天气<好>", "\N{GRINNING FACE} 天气<坏>"),
    ],
)
def test_differences_are_marked_inside_a_line(prediction, truth):
    lines = with_marks(diff(plain(prediction), plain(truth)))
    sides = ["\n".join(written(pieces) for kind, *pieces in lines if kind == side) for side in ("predicted", "true")]
    assert sides == [prediction, truth]


TEXTS = st.lists(st.sampled_from([*"ab:;(1,) \n", "goal: ", "above ", "left", "same row ", "(1, 2)"])).map("".join)


@given(TEXTS, TEXTS)
def test_marking_loses_no_text(ours, theirs):
    assert [*map("".join, marked_belief(ours, theirs, 0.0, {}))] == [ours, theirs]
    lines = diff(ours, theirs)
    assert [(kind, "".join(pieces)) for kind, *pieces in with_marks(lines)] == lines
