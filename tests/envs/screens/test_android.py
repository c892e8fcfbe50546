import json

import pytest
from PIL import Image

from tests.envs.screens import phone
from tests.envs.tools.playing import call, jsonl, played, texts
from tests.scripted_server import MODEL, ScriptedServer
from worldloop import UsageError, evaluate
from worldloop.envs.screens.android.device import Action, Screen, commands_of
from worldloop.errors import EnvError
from worldloop.recipes.schema import RecordSettings
from worldloop.worldmodel import read_trajectories, record

ADD = {
    "request": "Note down milk.",
    "setup": [": > notes"],
    "checks": [{"shell": "cat notes", "equals": "milk"}, {"element": "milk"}],
    "solution": [{"action_type": "click", "element": "Notes"}, {"action_type": "input_text", "text": "milk"}],
    "split": "test",
}
ASK = {"request": "What is noted?", "setup": ["echo tea > notes"], "answer": "tea", "solution": [], "split": "test"}


def act(kind, **fields):
    return json.dumps({"action_type": kind, **fields})


OPEN, DONE = act("open_app", app_name="notes"), act("status", goal_status="complete")


@pytest.fixture
def options(tmp_path):
    Image.new("RGB", phone.SIZE, "blue").save(tmp_path / "screen.png")
    tasks = jsonl(tmp_path / "tasks.jsonl", ADD, ASK, ADD | {"request": "Add milk.", "split": "train"})
    quick = {"read_seconds": 0, "equal_reads": 1}
    return {
        "device": phone.SERIAL,
        "adb": phone.install(tmp_path),
        "tasks": tasks,
        "apps": {"Notes": phone.PACKAGE},
    } | quick


@pytest.mark.parametrize("more", [{}, {"view": "screenshot", "calls": True}], ids=["elements", "points in tool calls"])
def test_the_expert_does_the_tasks(options, more):
    agent = {"strategy": "tool_call" if more else "no_think", "coordinates": [1000, 1000]}
    add, ask = evaluate("android", "expert", options=options | more, agent=agent, controls=False).episodes
    assert add.success and ask.success
    if more:  # The reply is on the grid, and the action in pixels.
        assert add.turns[0].reply.calls[0].arguments == '{"x": 504, "y": 43}'
        assert add.turns[0].actions == (call("click", x=54, y=10),)


def test_only_a_task_that_is_really_done_is_rewarded(options):
    endings = [[DONE], [OPEN, act("input_text", text="milky"), DONE], [act("status", goal_status="infeasible")]]
    assert [played("android", actions, **options)[1][-1].reward for actions in endings] == [0, 0, 0]
    assert not played("android", [act("answer", text="coffee")], seed=1, **options)[1][0].success


def test_typed_text_stays_text_in_the_devices_shell(options, tmp_path):
    text = "a b; touch x $(touch x) `touch x` 'q' \"&|<>*\\ 100%s"
    *_, seen = texts("android", [OPEN, act("input_text", text=text)], **options)
    assert (tmp_path / "notes").read_text() == text + "\n" and not (tmp_path / "x").exists()
    assert json.loads(seen.splitlines()[2].removeprefix("UI element 2: "))["text"] == text


def test_mistakes_are_invalid_steps_that_send_nothing(options, tmp_path):
    mistakes = {
        "tap 3": "not a JSON object",
        act("click"): "needs an index",
        act("click", index=7): "no element",
        act("click", index=-1): "no element",
        act("click", index=0, x=1, y=1): "an index, or else both",
        act("click", x=108, y=1): "on the screen",
        act("input_text", text="café"): "only ASCII",
        act("open_app", app_name="a.b; reboot"): "the apps are Notes",
        act("scroll"): "needs direction",
        act("shell", text="id"): "action_type",
    }
    for step, cause in zip(played("android", mistakes, **options)[1], mistakes.values(), strict=True):
        assert not step.valid and cause in step.observation.text
    assert (tmp_path / "log").read_text() == "input keyevent 3\n"


@pytest.mark.parametrize("failure", [*phone.FAILURES, "cut", "moving"])
def test_a_failed_or_stale_dump_is_never_shown(options, tmp_path, failure):
    (tmp_path / "failures").write_text(f"\n\n{failure}")  # It comes after the two reads of the first screen.
    (seen,) = texts("android", [OPEN], **options | {"equal_reads": 2})
    assert '"Clear"' in seen and (tmp_path / "failures").read_text() == ""


def test_a_device_that_gives_no_screen_fails_the_episode_and_is_never_picked(options, tmp_path):
    (tmp_path / "failures").write_text("busy\n" * 5)
    with pytest.raises(EnvError, match="no screen in 5 tries: 'ERROR: could not get idle state"):
        played("android", [], **options)
    for change, cause in [({"device": ""}, "none is ever picked"), ({"device": "other"}, "adb devices")]:
        with pytest.raises((UsageError, EnvError), match=cause):
            played("android", [], **options | change)


@pytest.mark.parametrize(
    ("action", "command"),
    [
        (act("scroll", direction="down"), "input swipe 50 100 50 1 500"),
        (act("swipe", direction="down"), "input swipe 50 1 50 199 500"),
        (act("scroll", direction="left"), "input swipe 50 100 99 100 500"),
        (act("long_press", x=3, y=4), "input swipe 3 4 3 4 1000"),
        (call("navigate_back"), "input keyevent 4"),
    ],
)
def test_gestures_are_androidworlds(action, command):
    assert [
        " ".join(map(str, one)) for one in commands_of(Action.read(action), Screen((0, 0), []), (100, 200), {})
    ] == [command]


def test_a_recording_is_simulated_from_its_changes(options, tmp_path):
    env = {"name": "android", "options": options}
    record(RecordSettings(env=env, model="expert", episodes=1, held_out=0), data := tmp_path / "phone.jsonl")
    (run,) = read_trajectories(data)
    assert run.domain == "android" and run.success and run.initial_state.startswith("UI element 0: ")
    with ScriptedServer(lambda _: f"= {run.initial_state}\n+ UI element 1: new") as server:
        model = {"name": MODEL, "base_url": server.url}
        simulator = {"model": model, "data": str(data), "style": {"changes": True}, "rule": f"{__file__}:nothing"}
        _, (step, last) = played("simulator", [call("wait"), DONE], **simulator)
    assert step.observation.text == f"{run.initial_state}\nUI element 1: new" and last.terminated


def nothing(trajectory):
    return None
