import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.envs.tools.playing import played
from tests.scripted_server import MODEL, ScriptedServer
from worldloop.worldmodel import Trajectory, write_trajectories
from worldloop.worldmodel.benchmark.baselines import Baselines
from worldloop.worldmodel.changes import apply_changes, changed_lines_f1, write_changes
from worldloop.worldmodel.trajectory import Transition

MENUS = "\n".join(f"menu\t{name}\t(1, 2)\t(3, 4)" for name in ("File", "Edit", "View", "Help"))
screens = st.lists(st.sampled_from(["a" * 30, "b" * 30, "c" * 30, "- a", " d"]), max_size=12).map("\n".join)


@given(screens, screens)
@example("\n".join("ababab"), "\n".join("ababxab"))
def test_a_screen_is_rebuilt_from_its_changes(before, after):
    assert apply_changes(before, write_changes(before, after)) == after


def test_only_the_changed_lines_are_written_and_scored():
    before, after = (f"{MENUS}\ntext\t{number}" for number in (7, 42))
    assert (write_changes(before, after), write_changes(before, before)) == ("- text\t7\n+ text\t42", "(no change)")
    scores = [changed_lines_f1(before, said, after) for said in (after, before, f"{MENUS}\ntext\t41", "text\t42")]
    assert scores == [1, 0, 0, 1 / 3] and changed_lines_f1(before, after, before) is None


@pytest.fixture
def data(tmp_path):
    def run(split, number):
        shown = f"{MENUS}\ntext\t{number}"
        turns = [
            Transition(f"pyautogui.write('{number}')", shown, "", 0, "running"),
            Transition("DONE", shown, "", 1, "solved"),
        ]
        return Trajectory(split, "os", tuple(turns), "Type.", initial_state=f"{MENUS}\ntext\t0", split=split)

    write_trajectories(path := tmp_path / "runs.jsonl", [run("train", 1), run("validation", 2), run("test", 3)])
    return str(path)


def test_training_asks_for_the_changes_and_scores_the_whole_screen(data):
    options = {"data": data, "changes": True, "history": 0, "outcomes": True, "without": ["short"]}
    written = "- text\t0\n+ text\t1\n**Outcome:** running, reward 0"
    seen, steps = played("next_observation", [None, written, "(no change)"], **options)
    assert f"**Current State:**\n{MENUS}\ntext\t0" in seen.text
    assert [(step.success, step.measures["changed_lines"]) for step in steps] == [(True, 1), (True, 1), (False, 0)]


def test_a_benchmark_shows_the_changed_lines_beside_both_baselines(data, tmp_path, cli):
    with ScriptedServer(lambda _: "- text\t0\n+ text\t3") as server:
        arguments = ["--model", MODEL, "--base-url", server.url, "--changes", "--out", tmp_path / "out", "--json"]
        code, printed, _ = cli("wm", "bench", data, *arguments)
    means = {name: measure["mean"] for name, measure in json.loads(printed)["overall"]["measures"].items()}
    expected = {"changed_lines": 1, "nearest_turn_changed_lines": 0, "unchanged_baseline": 0.5, "exact": 0.5}
    assert code == 0 and {name: means[name] for name in expected} == expected
    assert f"{MENUS}\ntext\t3" in json.loads((tmp_path / "out/predictions.jsonl").read_text().splitlines()[0])["gen"]


def test_the_nearest_turns_changes_are_made_to_the_screen_at_hand():
    def run(title):
        before = f"{title}\n{MENUS}"
        return Trajectory(title, "os", (Transition("click", f"{before}\nopen"),), initial_state=before)

    assert Baselines.of([run("a.txt")]).figures(run("b.txt"), 0)["nearest_turn_changed_lines"] == 1
