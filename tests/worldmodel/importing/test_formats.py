import json
from dataclasses import replace

import pytest
from PIL import Image

from tests.worldmodel.importing.logs import call, chat, pairs, seen, skipped
from worldloop.episode import Ending, Episode, Observation, Reply, Step, Turn
from worldloop.runs.folder import RunFolder
from worldloop.worldmodel import Transition, read_trajectories
from worldloop.worldmodel.importing.pipeline import import_logs

LS = {"command": "ls"}
SCHEMA = {"name": "bash", "description": "Runs a command.", "parameters": {"type": "object"}}
NESTED = [{"type": "function", "function": SCHEMA}]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "List the files."}]

# One run, as each format writes it.
LOGS = {
    "swe_agent": {
        "trajectory": [{"action": "ls\n", "observation": "a.txt", "thought": "PONDER", "response": "PONDER"}],
        "history": [OPENING[0], {"role": "user", "content": "A demonstration.", "is_demo": True}, OPENING[1]],
    },
    "mini_swe_agent": [
        *OPENING,
        {"role": "assistant", "content": "PONDER\n\n```bash\nls\n```"},
        {"role": "user", "content": "a.txt"},
    ],
    "openhands": [
        {"id": 0, "source": "agent", "action": "system", "args": {"content": "Be brief.", "tools": NESTED}},
        {"id": 1, "source": "user", "action": "message", "args": {"content": "List the files."}},
        {"id": 2, "cause": 1, "observation": "null", "content": ""},
        {"id": 3, "source": "agent", "action": "bash", "args": {**LS, "thought": "PONDER"}},
        {"id": 4, "cause": 3, "observation": "agent_state_changed", "content": ""},
        {"id": 5, "cause": 3, "observation": "run", "content": "a.txt"},
    ],
    "atif": {
        "schema_version": "ATIF-v1.6",
        "agent": {"tool_definitions": NESTED},
        "steps": [
            {"source": "system", "message": "Be brief."},
            {"source": "user", "message": "List the files."},
            {"source": "system", "message": "A notice."},
            {
                "source": "agent",
                "message": "PONDER",
                "tool_calls": [{"tool_call_id": "a", "function_name": "bash", "arguments": LS}],
                "observation": {"results": [{"content": "a.txt"}]},
            },
        ],
    },
    "openai_responses": {
        "responses_create_params": {"instructions": "Be brief.", "input": "List the files.", "tools": [SCHEMA]},
        "response": {
            "output": [
                {"type": "reasoning", "summary": [{"text": "PONDER"}]},
                {"type": "function_call", "id": "x", "call_id": "a", "name": "bash", "arguments": json.dumps(LS)},
                {"type": "function_call_output", "call_id": "a", "output": "a.txt"},
            ]
        },
    },
    "openai_chat": {
        "tools": NESTED,
        "traj": [
            *OPENING,
            {"role": "assistant", "content": "PONDER", "tool_calls": [call("a", "bash", **LS)]},
            {"role": "tool", "tool_call_id": "a", "content": "a.txt"},
        ],
    },
    "sharegpt": {
        "system": "Be brief.",
        "tools": json.dumps([SCHEMA]),
        "conversations": [
            {"from": "human", "value": "List the files."},
            {"from": "function_call", "value": json.dumps({"name": "bash", "arguments": LS})},
            {"from": "observation", "value": "a.txt"},
            {"from": "gpt", "value": "PONDER"},
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "bash", "description": "Runs a command.", "input_schema": {"type": "object"}}],
        "messages": [
            OPENING[1],
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "PONDER"},
                    {"type": "tool_use", "id": "a", "name": "bash", "input": LS},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "a.txt"}]}
                ],
            },
        ],
    },
}


@pytest.mark.parametrize("name", LOGS)
def test_each_format_gives_the_same_run_without_its_reasoning(imported, name):
    [run], report = imported(LOGS[name])
    assert pairs(run) == [({"name": "bash", "arguments": LS}, "a.txt")]
    assert (run.source, run.domain, run.instructions, run.task) == (name, "swe", "Be brief.", "List the files.")
    assert run.tools_inferred if "swe_agent" in name else run.tools == (SCHEMA,)
    assert "PONDER" not in repr(run) and not report.skipped


def damaged(value):
    """Copies of a JSON value, each with one part replaced by a value of another type."""
    yield from (None, 7, "x", [], [[]], {"type": []})
    if isinstance(value, dict):
        yield from ({**value, key: new} for key in value for new in damaged(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:i], new, *value[i + 1 :]] for i in range(len(value)) for new in damaged(value[i]))


@pytest.mark.parametrize("name", LOGS)
def test_a_value_of_the_wrong_type_spoils_no_other_line(imported, name):
    runs, _ = imported(*damaged(LOGS[name]), chat("whole"))
    assert ["whole"] in seen(runs)


def test_parallel_calls_get_their_own_results_and_the_unanswered_are_reported(imported):
    messages = [
        {"role": "assistant", "tool_calls": [call("a", "first"), call("b", "second"), call("c", "lost")]},
        {"role": "tool", "tool_call_id": "b", "content": ""},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        {"role": "assistant", "tool_calls": [call("c", "again")]},
        {"role": "tool", "tool_call_id": "c", "content": "3"},
        {"role": "tool", "tool_call_id": "z", "content": "stray"},
    ]
    [run], report = imported({"messages": messages})
    assert [(action["name"], result) for action, result in pairs(run)] == [
        ("first", "1"),
        ("second", ""),
        ("again", "3"),
    ]
    assert skipped(report) == {"a call with no result": ["log:1"], "a result with no call": ["log:1"]}


def test_a_message_with_an_unknown_role_is_reported(imported):
    _, report = imported([{"role": "narrator", "content": "Once."}, *chat("x")["messages"]])
    assert skipped(report) == {"a message with an unknown role": ["log, item 1"]}


def test_a_thinking_tool_keeps_its_turn_and_loses_its_thought(imported):
    thought = {"role": "assistant", "tool_calls": [call("a", "think", thought="PONDER")]}
    [run], _ = imported([thought, {"role": "tool", "content": ""}])
    assert pairs(run) == [({"name": "think", "arguments": {"thought": ""}}, "")]


def test_a_chat_that_only_shows_a_command_has_no_turn(imported):
    advice = [OPENING[1], {"role": "assistant", "content": "```bash\nls\n```"}, {"role": "user", "content": "Thanks!"}]
    runs, report = imported({"messages": advice}, chat("x"))
    assert seen(runs) == [["x"]]
    assert skipped(report) == {"a run in which no action has a result": ["log:1"]}


def test_terminus_actions_are_lists_of_keystrokes(imported):
    def step(**fields):
        return {"source": "agent", "observation": {"results": [{"content": "$"}]}, **fields}

    cd, ls = {"keystrokes": "cd /\n", "duration": 0.1}, {"keystrokes": "ls\n", "duration": 2}
    steps = [
        {"source": "user", "message": "Use JSON.\nTask Description:\nTidy up.\n\nCurrent terminal state:\n$"},
        step(tool_calls=[{"function_name": "bash_command", "arguments": typed} for typed in (cd, ls)]),
        step(message="PONDER " + json.dumps({"analysis": "PONDER", "commands": [ls]})),
        step(message='{"analysis": "PONDER", "comm'),
        step(tool_calls=[{"function_name": "mark_task_complete", "arguments": {}}]),
    ]
    [run], _ = imported({"schema_version": "ATIF-v1.6", "steps": steps})
    assert [action for action, _ in pairs(run)] == [[cd, ls], [ls], []]
    assert (run.domain, run.instructions, run.task, run.initial_state) == ("terminal", "Use JSON.", "Tidy up.", "$")


def test_the_domain_can_be_overridden(imported):
    [run], _ = imported(LOGS["swe_agent"], domain="terminal")
    assert (run.domain, pairs(run)) == ("terminal", [([{"keystrokes": "ls\n", "duration": 1.0}], "a.txt")])


@pytest.mark.parametrize(
    ("action", "domain"),
    [
        ({"name": "web_search", "arguments": {}}, "search"),
        ({"name": "book_flight", "arguments": {}}, "mcp"),
        ({"action_type": "click", "index": 3}, "android"),
        ("pyautogui.click(1, 2)", "os"),
        ("fill('12', 'milk')", "web"),
        ("go north", "text"),
    ],
)
def test_the_domain_is_guessed_from_the_actions(imported, action, domain):
    [run], _ = imported({"did": action, "saw": "ok"}, mapping={"action": "did", "observation": "saw"})
    assert run.domain == domain


def test_the_verdict_is_the_logs_or_none(imported):
    runs, _ = imported(
        chat("a", reward=1.0), chat("b", reward=0), chat("c", resolved=True), chat("d", reward=float("nan"))
    )
    assert [run.success for run in runs] == [True, False, True, None]


def test_the_longest_benchmark_row_stands_for_its_trajectory(imported):
    prompts = [
        "### Turn 1\n**Task Instruction:**\nGo.\n\n**Current State:**\n [0] Home\n\n**Action:**\n```json\ntap\n```",
        "### Turn 2\n**Action:**\n```\nwrite\n```\ninner\n```\n```\n\nPredict what follows.",
    ]
    responses = ["**Environment Observation:**\n [0] Menu", "**Environment Observation:**\nDone"]

    def row(task, turns):
        return {
            "task": task,
            "id": 7,
            "system_str": f"S{turns}",
            "prompt": prompts[:turns],
            "response": responses[:turns],
        }

    (phone, web), _ = imported(row("x/android", 1), row("x/android", 2), row("web", 1), row("x/android", 1))
    assert phone.turns == (Transition("tap", " [0] Menu", " [0] Home"), Transition("write\n```\ninner\n```", "Done"))
    assert (phone.domain, phone.system, phone.task, phone.split) == ("android", "S2", "Go.", "test")
    assert (web.domain, len(web.turns)) == ("web", 1)


def test_a_run_folder_gives_a_transition_for_each_action_and_skips_images(tmp_path):
    results = (Step(Observation("wall"), -0.1, valid=False), Step(Observation("goal"), 1.0, True, success=True))
    turn = Turn(Observation("start"), Reply("PONDER"), actions=("Up", "Left"), results=results)
    episode = Episode("maze", 3, (turn,), Ending.TERMINATED, True, initial_state="A maze.", tools=(SCHEMA,))
    image = Observation(Image.new("RGB", (2, 2)))
    drawn = Turn(image, Reply(""), actions=("Up",), results=(Step(image),))
    folder = RunFolder(tmp_path / "run")
    folder.episodes.save(
        1, "test_greedy", [episode, replace(episode, turns=(drawn,), last_observation=image)], "natural"
    )
    folder.marker.write_text("{}")

    report = import_logs(folder.path, tmp_path / "out.jsonl")
    [run] = read_trajectories(tmp_path / "out.jsonl")
    assert run.turns == (Transition("Up", "wall", "", -0.1, "invalid"), Transition("Left", "goal", "", 1.0, "solved"))
    assert (run.task, run.initial_state, run.split, run.success) == ("start", "A maze.", "test", True)
    assert run.tools == (SCHEMA,)
    assert skipped(report)["a turn seen only as an image"] == ["step-000001-test_greedy.jsonl:2"]


def test_trajectories_import_unchanged(imported, tmp_path):
    first, _ = imported(*LOGS.values())
    assert imported((tmp_path / "out.jsonl").read_bytes())[0] == first


@pytest.mark.parametrize("answered", [{"call_id": "k"}, {}])
def test_a_hosted_tool_never_takes_another_calls_result(imported, answered):
    items = [
        {"type": "file_search_call"},
        {"type": "function_call", "call_id": "k", "name": "count", "arguments": "{}"},
        {"type": "function_call_output", "output": "12", **answered},
    ]
    (run,), _ = imported({"input": [OPENING[1], *items]})
    assert pairs(run) == [({"name": "count", "arguments": {}}, "12")]


def test_a_result_goes_to_the_call_with_its_id_before_one_with_none(imported):
    asked = {"role": "assistant", "tool_calls": [call(None, "first"), call("k", "second")]}
    results = [{"role": "tool", "tool_call_id": "k", "content": "2"}, {"role": "tool", "content": "1"}]
    assert seen(imported({"messages": [OPENING[1], asked, *results]})[0]) == [["1", "2"]]


def test_the_built_in_tools_of_the_responses_api_are_turns(imported):
    printed = [{"stdout": "/srv", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
    items = [
        {"type": "shell_call", "id": "x", "call_id": "a", "action": {"commands": ["pwd"]}},
        {"type": "shell_call_output", "call_id": "a", "output": printed},
        {"type": "local_shell_call", "call_id": "b", "action": {"command": ["id"]}},
        {"type": "local_shell_call_output", "id": "b", "output": "root"},
        {"type": "apply_patch_call", "call_id": "c", "operation": {"type": "delete_file", "path": "f"}},
        {"type": "apply_patch_call_output", "call_id": "c", "status": "failed"},
        {"type": "computer_call", "call_id": "d", "action": {"type": "wait"}},
        {"type": "computer_call_output", "call_id": "d", "output": {"type": "computer_screenshot", "image_url": "u"}},
    ]
    (run,), report = imported({"input": [OPENING[1], *items]})
    assert pairs(run) == [
        ({"name": "shell", "arguments": {"commands": ["pwd"]}}, json.dumps(printed)),
        ({"name": "local_shell", "arguments": {"command": ["id"]}}, "root"),
        ({"name": "apply_patch", "arguments": {"type": "delete_file", "path": "f"}}, "failed"),
    ]
    assert (run.domain, list(report.skipped)) == ("swe", ["a turn seen only as an image"])
