import asyncio
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.envs.tools.playing import jsonl, played
from worldloop.envs.qa.grading import AnswerKey, grade
from worldloop.envs.qa.partial_credit import temporal_iou, word_error_rate

spans = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)).map(lambda x: (x[0], sum(x))), min_size=1, max_size=4)
words = st.lists(st.sampled_from("abc"), max_size=7).map(tuple)


@given(spans, spans)
def test_temporal_iou_counts_the_seconds_that_both_cover(said, truth):
    ours, theirs = ({second for start, end in side for second in range(start, end)} for side in (said, truth))
    assert temporal_iou(said, truth) == pytest.approx(len(ours & theirs) / len(ours | theirs))


@given(words, words.filter(bool))
def test_word_error_rate_is_the_fewest_edits(said, truth):
    @cache
    def edits(a, b):
        if not (a and b):
            return len(a + b)
        return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))

    assert word_error_rate(said, truth) == min(edits(said, truth) / len(truth), 1)


@pytest.mark.parametrize(
    ("check", "key", "reply", "score"),
    [
        ("spans", "10 to 20", "<answer>15s - 25s</answer>", 1 / 3),
        ("spans", "60 to 70", "From 1:00 to 1:05.", 0.5),
        ("spans", "10 to 20", "20 to 10", 0),
        ("spans", "10 to 20", "10 to 20, 30", 0),
        ("transcript", "It's a fine day.", "it\u2019s a FINE way", 0.75),
        ("estimate", "200", "150", 0.75),
        ("estimate", "200", "150 or 200", 0),
        ("estimate", "200", "900", 0),
        ("estimate", "0", "0.0", 1),
    ],
)
def test_a_nearly_right_answer_earns_a_part(check, key, reply, score):
    assert list(asyncio.run(grade(AnswerKey(check, [key]), reply)).scores.values()) == [pytest.approx(score)]


@pytest.mark.parametrize(
    ("check", "answer"), [("spans", [[1.5, 3], [8, 9]]), ("transcript", "Well, no.\nIt is not."), ("estimate", 2.5)]
)
def test_a_tables_own_answer_earns_all(tmp_path, check, answer):
    table = jsonl(tmp_path / "rows.jsonl", {"question": "When?", "answer": answer})
    _, (step,) = played("dataset", [None], test=table, check=check)
    assert (step.reward, step.success) == (1, True)
