"""The simulator's reward. It reads only the request, the recorded initial state and the agent's calls."""

import json
import re

Items = dict[int, dict]


def apply(items: Items, name: str, arguments: dict) -> None:
    """Makes the change that a call asks for."""
    if name == "add_item":
        items.setdefault(arguments["id"], arguments)
    elif name == "move_item" and arguments["id"] in items:
        items[arguments["id"]] = items[arguments["id"]] | arguments
    elif name == "remove_items":
        for number in arguments["ids"]:
            items.pop(number, None)


def wanted(request: str, start: Items) -> Items:
    """The items as they should be at the end."""
    items, place = dict(start), request.split()[-1].rstrip(".")
    ids = [int(number) for number in re.findall(r"\d+", request)]
    if request.startswith("Add"):
        apply(items, "add_item", {"id": ids[0], "name": request.split()[4].rstrip(","), "place": place})
    elif request.startswith("Move"):
        apply(items, "move_item", {"id": ids[0], "place": place})
    elif request.startswith("Remove"):
        apply(items, "remove_items", {"ids": ids or [key for key, item in start.items() if item["place"] == place]})
    return items


def is_solved(trajectory) -> float | None:
    """None until the agent answers. Then 1 if it made just the changes asked for, and named any place asked for."""
    *calls, last = (json.loads(turn.action) for turn in trajectory.turns)
    if last["name"] != "respond":
        return None
    start = {item["id"]: item for item in map(json.loads, trajectory.initial_state.splitlines())}
    items = dict(start)
    for call in calls:
        apply(items, call["name"], call["arguments"])
    question = re.fullmatch(r"Where is item (\d+)\?", trajectory.task)
    if question and last["arguments"]["content"].strip(" .") != start[int(question[1])]["place"]:
        return 0.0
    return float(items == wanted(trajectory.task, start))
