"""A reader's working folder, in which the docs' commands run as they are written, but on very little."""

import gzip
import json
import shutil

from tests.docs.pages import ROOT, blocks
from worldloop.worldmodel.judge import DIMENSIONS

CALL = {"id": "1", "type": "function", "function": {"name": "cancel", "arguments": '{"order": 7}'}}
CHAT = {
    "messages": [
        {"role": "user", "content": "Cancel order 7, for ann@example.org."},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": '{"user_id": "ann_1", "address": "1 Elm St"}'},
    ]
}
FILES = {
    "guess.py": blocks("docs/environments.md", "python")[0],
    "colours.py": blocks("README.md", "python")[0],
    "reach.py": blocks("docs/tutorial.md", "python")[0],
    "reach.yaml": blocks("docs/tutorial.md", "yaml")[0],
    "reach-smolvlm.yaml": blocks("docs/tutorial.md", "yaml")[1],
    "logs/chat.json": json.dumps(CHAT | {"metadata": {"customer": "ann"}}),
    "tools.json": '[{"name": "cancel", "parameters": {"type": "object"}}]',
    "chats.jsonl": json.dumps(CHAT),
    "calls.jsonl": '{"trace": 1, "step": 1, "call": {"name": "cancel", "input": {}}, "result": "done"}',
    "AgentWorldBench/mcp_test.jsonl": '{"task": "mcp", "id": 1, "prompt": ["cancel(7)"], "response": ["done"]}',
    "path/to/project/sums.py": "def add(a, b):\n    return a + b + 0\n\n\ndef less(a, b):\n    return a < b\n",
    "path/to/project/test_sums.py": "import unittest, sums\nclass T(unittest.TestCase):\n"
    "    def test(self):\n        assert sums.add(1, 2) == 3 and not sums.less(1, 1)\n",
}


def furnish(folder):
    """With the files that the docs take their reader to have."""
    import pyarrow.parquet

    shutil.copytree(ROOT / "examples", folder / "examples")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "session.json.gz").write_bytes(gzip.compress(json.dumps(CHAT).encode()))
    pyarrow.parquet.write_table(pyarrow.table({"question": ["1 + 1?"], "answer": ["2"]}), folder / "other.parquet")
    event = {"trace": 1, "name": "cancel", "input": "{}", "output": "done", "type": "tool", "status": "ok"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([event]), folder / "events.parquet")


def any_model(request):
    """A served model that gives each kind of asker something that it can use."""
    asked = json.dumps(request["messages"][-1]["content"])
    if "already_written" in asked:
        return json.dumps({"task": "Drop it", "initial_state": "order 9", "rubric": ["order 9"], "tools": ["cancel"]})
    if "theme" in asked and "example" in asked:
        return json.dumps(json.loads(request["messages"][-1]["content"])["example"])
    scores = dict.fromkeys([*DIMENSIONS, "solvable", "not_yet_met", "rubric_fits"], 1)
    verdict = f"<final_evaluation>{json.dumps({'scores': scores})}</final_evaluation>"
    return f"{verdict}<predicted_observation>done\n**Outcome:** ended, reward 0</predicted_observation>"


def shrink(recipe, world_model):
    """To a step of each stage, on the smallest nano. So little training makes no simulator, so one is served."""
    model = recipe["model"] if isinstance(recipe["model"], dict) else {}
    smallest = {"width": 32, "layers": 1, "corpus": 2, "copying": False}
    recipe["model"] = {"name": "nano", "nano": model.get("nano", {}) | smallest}
    recipe["agent"] = recipe.get("agent", {}) | {"max_tokens": 2}
    recipe["evaluation"] = recipe.get("evaluation", {}) | {"every": 0, "greedy": False, "untrained": False}
    for stage in recipe["stages"]:
        if stage.get("steps", 1):
            stage.pop("tasks", None)
            stage |= {"steps": 1, "passes": None, "tasks_per_step": 1}
    if recipe.get("record"):
        recipe["record"] |= {"episodes": 30 if any(stage.get("task_fraction") for stage in recipe["stages"]) else 8}
        recipe["record"] |= {"held_out": 2}
    for env in (env for env in recipe["envs"] if isinstance(env, dict) and env["name"] == "simulator"):
        env["options"] |= {"model": world_model, "style": {"outcomes": True}}
    if recipe.get("world_model"):
        shrink(recipe["world_model"], world_model)
    return recipe
