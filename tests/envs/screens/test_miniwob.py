import asyncio

import pytest

from tests.envs.tools.playing import played
from worldloop import evaluate
from worldloop.envs.base import EnvSpec
from worldloop.rollout.checks import check_env

pytestmark = pytest.mark.needs("chromium")


def test_the_expert_does_held_out_pages_of_several_tasks():
    tasks = ["click-test-2", "click-button", "click-dialog", "click-dialog-2", "focus-text-2"]
    result = evaluate("miniwob", "expert", options={"tabs": 1, "tasks": tasks}, episodes=15, controls=False)
    assert [episode.success for episode in result.episodes] == [True] * 15
    assert {episode.turns[0].observation.images[0].size for episode in result.episodes} == {(160, 210)}


def test_there_is_no_time_limit_and_no_parsed_goal():
    actions = ["time.sleep(5)", "time.sleep(5)", "WAIT", "pyautogui.click(20, 64)", "pyautogui.write('Jerald')"]
    first, steps = played(
        "miniwob", [*actions, "pyautogui.press(['tab', 'enter'])"], 1, tasks="enter-text", view="tree"
    )
    assert first.parts[0] == 'Enter "Jerald" into the text field and press Submit.'
    assert "input_text\tJerald\t" in steps[-2].observation.text
    assert [(step.reward, step.terminated) for step in steps] == [(0, False)] * 5 + [(1, True)]
    first, _ = played("miniwob", [], tasks="email-inbox-nl-turk", view="tree")
    assert isinstance(first.parts[0], str) and "fields" not in first.text


def test_a_seed_plays_the_same_whatever_its_page_showed_before():
    findings = asyncio.run(check_env(EnvSpec("miniwob", {"tasks": "click-dialog"}), 2))
    assert {finding.status for finding in findings} == {"ok", "note"}


def test_a_wrong_click_ends_the_episode_with_nothing():
    _, (outside, wrong) = played(
        "miniwob", ["pyautogui.click(200, 9)", "pyautogui.click(88, 132)"], tasks="click-test-2"
    )
    assert not outside.valid and wrong.terminated and wrong.reward == 0
