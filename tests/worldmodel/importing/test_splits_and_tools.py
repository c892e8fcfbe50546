import json
from collections import Counter

import pytest
from jsonschema import validate

from tests.worldmodel.importing.logs import call, chat
from worldloop import UsageError
from worldloop.envs.tasks import split_of
from worldloop.worldmodel.initial_states import tools_of

LOOK = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}


def trials(tasks, each=3):
    return [
        chat(f"{task}-{trial}", "b", task=f"Request {task}, wording {trial}", task_id=task, user={"id": trial})
        for task in range(tasks)
        for trial in range(each)
    ]


def stored(task, **fields):
    turns = [{"action": "go", "observation": "ok"}]
    return {"format_version": 1, "id": "a", "domain": "text", "turns": turns, "task": task, **fields}


def calling(name, **arguments):
    asked = {"role": "assistant", "tool_calls": [call("a", name, **arguments)]}
    return {"messages": [asked, {"role": "tool", "tool_call_id": "a", "content": "ok"}]}


def test_the_trials_of_a_task_share_a_split_which_more_logs_do_not_change(imported):
    few, many = ({(run.task_id, run.split) for run in imported(*trials(count))[0]} for count in (40, 60))
    assert len(few) == 40 and few < many and len({split for _, split in few}) == 3


@pytest.mark.parametrize("first", range(0, 24, 3))
@pytest.mark.parametrize("tasks", [1, 2, 3])
def test_a_small_log_fills_train_then_test_then_validation(imported, first, tasks):
    runs, _ = imported(*trials(first + tasks, each=1)[first:])
    assert {run.split for run in runs} == set(["train", "test", "validation"][:tasks])


@pytest.mark.parametrize(
    ("share", "expected"),
    [(0.3, {"train": 36, "test": 18, "validation": 6}), (0, {"train": 54, "validation": 6})],
)
def test_the_test_share_is_exact(imported, share, expected):
    runs, report = imported(*trials(20), test_share=share)
    assert Counter(run.split for run in runs) == report.splits == expected


def test_a_task_id_is_the_same_however_its_number_is_written(imported):
    runs, _ = imported(*(chat(repr(name), task=repr(name), task_id=name) for name in (7, 7.0, "7")))
    assert [(run.task_id, run.split) for run in runs] == [("7", "train")] * 3


def test_a_field_or_the_run_decides_the_split_on_request(imported):
    runs, _ = imported(*trials(5), split_by="user.id")
    assert len({(run.task[-1], run.split) for run in runs}) == len({run.split for run in runs}) == 3
    assert len({run.split for run in imported(*trials(1), split_by="run")[0]}) == 3


@pytest.mark.parametrize(
    ("options", "message"), [({"split_by": "usr"}, 'no run has the field "usr"'), ({"test_share": 20}, "a fraction")]
)
def test_a_wrong_option_for_splitting_writes_nothing(imported, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        imported(*trials(2), **options)
    assert not (tmp_path / "out.jsonl").exists()


def test_stored_trajectories_keep_their_splits_and_new_trials_join_them(imported):
    requests = [f"Write to user{number}@shop.org" for number in range(30)]
    held_out = stored("Other words", split="test", task_id="0")
    runs, _ = imported(*map(stored, requests), *trials(1), held_out, replace=["email"], test_share=0.5)
    assert [run.split for run in runs] == [*map(split_of, requests), *["test"] * 4]


def test_every_run_offers_all_the_tools_with_schemas_that_fit_all_the_calls(imported):
    calls = [{"id": 7, "items": [{"price": 1}], "note": "x"}, {"id": 8, "items": [{"price": 1.5}], "note": None}]
    runs, _ = imported(*(calling("pay", **one) for one in [*calls, {"id": 9}]), calling("find"))
    assert all(run.tools == runs[0].tools for run in runs)
    find, pay = runs[0].tools
    item = {"type": "object", "properties": {"price": {"type": "number"}}, "required": ["price"]}
    properties = {"id": {"type": "integer"}, "items": {"type": "array", "items": item}}
    properties["note"] = {"type": ["null", "string"]}
    assert find["name"] == "find"
    assert pay["parameters"] == {"type": "object", "properties": properties, "required": ["id"]}
    for arguments in calls:
        validate(arguments, pay["parameters"])


def test_a_logs_own_schemas_are_kept_and_shared_and_only_inferred_ones_give_way(imported):
    (listed, bare), _ = imported(chat("a", tools=[LOOK]), calling("pay"))
    assert listed.tools == (LOOK,) and bare.tools[0] == LOOK and bare.tools[1]["name"] == "pay"
    other = {"name": "other"}
    assert (tools_of(listed, [other]), tools_of(bare, [other])) == ((LOOK,), (other,))


@pytest.mark.parametrize("content", [[LOOK], {"tools": [{"type": "function", "function": LOOK}]}])
def test_given_tools_go_to_every_run_and_a_missing_one_is_named(imported, tmp_path, caplog, content):
    (tmp_path / "tools.json").write_text(json.dumps(content))
    runs, _ = imported(chat("a"), calling("pay"), tools=tmp_path / "tools.json")
    assert [run.tools for run in runs] == [(LOOK,)] * 2 and "--tools lacks pay" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "holds no tool"),
        ('[{"title": "a"}]', 'needs a "name"'),
        ("[{", "not valid JSON"),
        ('[{"name": "a", "parameters": {"type": "OBJECT"}}]', 'parameters.type of "a" is not JSON Schema'),
    ],
)
def test_a_wrong_file_of_tools_is_refused(imported, tmp_path, content, message):
    (tmp_path / "tools.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        imported(chat("a"), tools=tmp_path / "tools.json")
