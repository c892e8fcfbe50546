import time

import pytest

from worldloop.episode import Reply
from worldloop.reasoning.strategies import STRATEGIES, split_actions

GOOD = {
    "no_think": "<answer>A</answer>",
    "free_think": "<think>Z</think><answer>A</answer>",
    "state_estimation": "<think><observation>S</observation><reasoning>Z</reasoning></think><answer>A</answer>",
    "transition_modeling": "<think><reasoning>Z</reasoning><prediction>P</prediction></think><answer>A</answer>",
    "world_modeling": "<think><observation>S</observation><reasoning>Z</reasoning><prediction>P</prediction></think>"
    "<answer>A</answer>",
}
FIELDS = {"think": "Z", "observation": "S", "reasoning": "Z", "prediction": "P", "answer": "A"}


@pytest.mark.parametrize("name", GOOD)
def test_each_strategy_takes_its_own_form_and_no_other(name):
    strategy = STRATEGIES[name]
    assert [other for other, text in GOOD.items() if strategy.parse(Reply(text)).well_formed] == [name]
    assert strategy.write(FIELDS) == GOOD[name]
    spaced = strategy.parse(Reply("\n " + GOOD[name].replace(">", ">\n").replace("<", " <")))
    assert spaced.well_formed and spaced.fields == {field: FIELDS[field] for field in strategy.fields}


@pytest.mark.parametrize(
    "text",
    [
        "Sure! <think>Z</think><answer>A</answer>",
        "<think>Z</think><answer>A</answer> Done.",
        "<think>Z</think> so <answer>A</answer>",
        "<think>Z<answer>B</answer></think><answer>A</answer>",
        "<answer>A</answer>",
    ],
)
def test_actions_are_still_taken_from_a_malformed_reply(text):
    parsed = STRATEGIES["free_think"].parse(Reply(text))
    assert not parsed.well_formed and parsed.fields["answer"] == "A"


@pytest.mark.parametrize("name", GOOD)
def test_a_template_that_opens_the_thought_leaves_a_good_reply_well_formed(name):
    rest = GOOD[name].removeprefix("<think>") if name != "no_think" else "</think>" + GOOD[name]
    assert STRATEGIES[name].parse(Reply(rest, prefill="<think>\n")).well_formed


@pytest.mark.parametrize("name", GOOD)
def test_a_template_that_closes_the_thought_leaves_a_good_reply_well_formed(name):
    closed = "<think>\n\n</think>\n\n"
    assert STRATEGIES[name].parse(Reply(GOOD[name], prefill=closed)).well_formed
    bare = STRATEGIES[name].parse(Reply("<answer>A</answer>", prefill=closed))
    assert bare.well_formed == (name in ("no_think", "free_think"))


def test_actions_past_the_limit_are_dropped_and_a_single_action_is_never_split():
    assert split_actions(" Up, ,Down ,Left,Right", 3, ",") == ("Up", "Down", "Left")
    assert split_actions("1,000", 1, ",") == ("1,000",)
    assert split_actions(" ", 1, ",") == ()


def test_a_reply_of_endless_tags_is_read_quickly():
    began = time.process_time()
    assert STRATEGIES["world_modeling"].parse(Reply("<think><answer>" * 100_000)).fields == {}
    assert time.process_time() - began < 2
