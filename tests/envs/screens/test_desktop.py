import os
import signal
import subprocess
import sys

import pytest

from tests.envs.tools.playing import alive, descendants, eventually, jsonl, played
from worldloop import UsageError
from worldloop.envs.screens.desktop.env import Desktop, DesktopState, Options
from worldloop.envs.screens.desktop.session import PACKAGES
from worldloop.envs.screens.desktop.tasks import KINDS, DesktopTask, generated
from worldloop.envs.tools.tasks import as_task

pytestmark = [pytest.mark.needs(name) for name in ("bubblewrap", *PACKAGES.split())]


def first_of(kind):
    return next(task for task in map(generated, range(99)) if task.category == kind)


@pytest.fixture
def desktop():
    opened = []

    def open_one(task, **options):
        opened.append(env := Desktop(Options(**options), [task], None))
        return env, env.reset(0)

    yield open_one
    for env in opened:
        env.close()


@pytest.mark.parametrize("kind", KINDS)
def test_the_expert_does_each_kind_of_task_and_leaves_no_process(desktop, kind):
    before = descendants()
    env, _ = desktop(task := first_of(kind), view="tree", calls=kind == "rename")
    assert not all(check.holds(task.files, env.screen) for check in task.checks)
    inside = descendants().keys() - before
    while not (step := env.step(env.expert())).terminated:
        assert step.valid
    assert step.success and len(inside) > 5
    eventually(lambda: not any(map(alive, inside)))


@pytest.mark.parametrize("action", ["write('new.txt\\n')", "write('new.txt'); pyautogui.press('enter')"])
def test_a_file_dialog_takes_an_enter_that_follows_typing_at_once(desktop, action):
    env, _ = desktop(first_of("create"), view="tree")
    for _ in range(2):
        env.step(env.expert())
    assert env.screen.window == "Save As"
    env.step(f"pyautogui.{action}")
    assert "new.txt" in env.screen.window


def test_a_seed_gives_one_first_observation_and_code_is_never_run(desktop, tmp_path):
    (env, first), (_, again) = (desktop(first_of("append"), view="both", width=800, height=600) for _ in range(2))
    assert first.text == again.text and first.images[0] is again.images[0] and first.images[0].size == (800, 600)
    assert not env.step(f"pyautogui.write(open('{tmp_path}/x', 'w').name)").valid and not list(tmp_path.iterdir())
    text = "--help é $(id) 'q'"
    step = env.step(f"pyautogui.hotkey('ctrl', 'a'); pyautogui.write({text!r})")
    assert f"text\t{text}\t" in step.observation.text and step.observation.images[0] != first.images[0]
    assert env.state().facts["content"] == text
    assert not env.step("DONE").success


def test_a_users_application_sees_none_of_their_files_nor_their_display(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":77")
    script = f"(ls {tmp_path} /root /home; echo $DISPLAY; ls /tmp/.X11-unix) > seen 2>&1; exec mousepad seen"
    task = {"request": "Print it.", "launch": [["sh", "-c", script]], "infeasible": True, "solution": []}
    first, (step,) = played("desktop", [None], tasks=jsonl(tmp_path / "tasks.jsonl", task), view="tree", table="full")
    assert first.text.count("No such file") == 2 and "/home:\\nuser\\n:0\\nX0" in first.text
    assert step.success and "position (top-left x&y)" in first.text


def test_an_interval_lets_a_key_repeat_in_the_calculator_and_a_faulty_solution_is_named(tmp_path, caplog):
    checks = [{"element": {"tag": "text", "text": "6006"}}, {"file": "~/a.txt"}]
    task = {"request": "Multiply.", "files": {"a.txt": ""}, "launch": [["galculator"]], "checks": checks}
    typed, astray = ["pyautogui.write('66*91=', interval=0.4)"], [{"click": {"tag": "textbox"}}]
    file = jsonl(tmp_path / "tasks.jsonl", task | {"solution": typed})
    assert played("desktop", [None, None], tasks=file, view="tree")[1][-1].success and not caplog.text
    file = jsonl(tmp_path / "tasks.jsonl", task | {"solution": astray})
    assert not played("desktop", [None], tasks=file, view="tree")[1][-1].success
    assert "'textbox' text=None, which the screen does not have" in caplog.text and "check number 1" in caplog.text


def test_ctrl_c_leaves_no_desktop():
    command = [sys.executable, "-m", "worldloop", "eval", "--env", "desktop", "--model", "random", "-o", "desktops=1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        eventually(lambda: job.poll() is not None or any("openbox\0" in one for one in descendants(job.pid).values()))
        inside = descendants(job.pid)
        os.kill(job.pid, signal.SIGINT)
    assert job.returncode == 130
    eventually(lambda: not any(map(alive, inside)))


def test_a_statement_earns_its_right_facts_and_hedging_earns_nothing():
    state = DesktopState({"window": 'say "hi"', "focus": "text", "content": "42"})
    assert [state.score(state.describe(form), form) for form in ("natural", "structured")] == [1, 1]
    assert state.score('focus: "text", content: "42", content: "41"', "natural") == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"files": {"../a": ""}}, "inside the home folder"),
        ({"checks": []}, "needs checks"),
        ({"checks": [{"equals": "a"}]}, "a file or an element"),
        ({"solution": ["os.system('a')"]}, "only calls of pyautogui"),
        ({"solution": ["pyautogui.hotkey('ctrl+s')"]}, "there is no key"),
        ({"launch": ["mousepad a.txt"]}, "a list of words"),
    ],
)
def test_a_bad_task_is_named(change, cause):
    with pytest.raises(UsageError, match=f"tasks:3.*{cause}"):
        as_task({"request": "a", "launch": [["mousepad"]], "checks": [{"file": "a"}]} | change, DesktopTask, "tasks:3")
