"""Writes chats for a warm start from a recording: python write_chats.py RECORDING CHATS

Each chat is a solved training run, under any request that names the values of its first call. So the chats teach the
form of the calls and where their arguments come from. For a request to add, to move, or to remove by id, they show a
wrong tool more often than the right one, which leaves that choice for RL to learn.
"""

import json
import random
import sys
from pathlib import Path

ADD, MOVE = "Add item {id}: a {name}, in the {place}.", "Move item {id} to the {place}."
OTHER_REQUESTS = {
    "get_item": [ADD, MOVE, "Remove items {id}, {others}."],
    "move_item": [ADD],
    "list_items": [MOVE],
}
OWN_REQUEST_SHARE = 0.7

recording, out = map(Path, sys.argv[1:])
runs = [run for run in map(json.loads, recording.read_text(encoding="utf-8").splitlines()) if run["split"] == "train"]
items = [json.loads(line) for run in runs for line in run["initial_state"].splitlines()]
generator, chats = random.Random(0), []
for run in runs:
    *calls, last = (json.loads(turn["action"]) for turn in run["turns"])
    if not run["success"] or len(calls) != (2 if "every" in run["task"] else 1):
        continue
    others = ", ".join(str(item["id"]) for item in generator.sample(items, generator.randint(1, 2)))
    values = generator.choice(items) | calls[0]["arguments"] | {"others": others}
    requests = [request.format(**values) for request in OTHER_REQUESTS.get(calls[0]["name"], [])]
    if generator.random() < OWN_REQUEST_SHARE:
        requests.append(run["task"])
    for request in requests:
        messages = [{"role": "system", "content": run["instructions"]}, {"role": "user", "content": request}]
        for call, turn in zip(calls, run["turns"], strict=False):
            messages.append({"role": "assistant", "tool_calls": [{"type": "function", "function": call}]})
            messages.append({"role": "tool", "content": turn["observation"]})
        messages.append({"role": "assistant", "content": last["arguments"]["content"]})
        chats.append({"messages": messages, "tools": run["tools"]})
out.write_text("".join(json.dumps(chat) + "\n" for chat in chats), encoding="utf-8")
