"""Writes tasks.jsonl, and chats.jsonl for a warm start, into the working folder.

Validation and test tasks are about items that training never sees. The chats call a tool at random, so they teach
the form of a call, and not which tool answers which question.
"""

import json
import random
from pathlib import Path

from agent import assistant
from shop import look_up

ITEMS = {
    "train": "lamp chair kettle pillow hammer mirror towel candle basket ladder bucket clock knife plate blanket brush "
    "shelf carpet vase spoon bottle helmet wallet jacket pencil radio tent rope glove scarf",
    "validation": "mug sofa drill fan whistle apron",
    "test": "desk fork broom umbrella camera bowl torch cushion belt kite",
}
QUESTIONS = {
    "price": ["How much is the {}?", "What does a {} cost?", "What do I pay for one {}?", "Is the {} expensive?"],
    "stock": ["How many of the {} are left?", "Is the {} sold out?", "Count the {} units.", "Any {} available?"],
    "aisle": ["Where is the {}?", "I cannot find the {}.", "Which way to the {}?", "Show me the {} section."],
}
TOOLS = [
    {"name": tool.name, "description": tool.description, "parameters": tool.params_json_schema}
    for tool in assistant.tools
]

generator, tasks, chats = random.Random(0), [], []
for split, items in ITEMS.items():
    for item in items.split():
        for column, question in ((column, one.format(item)) for column, own in QUESTIONS.items() for one in own):
            tasks.append({"question": question, "answer": str(look_up(column, item)), "split": split})
            if split == "train":
                guess = generator.choice(list(QUESTIONS))
                call = {"type": "function", "function": {"name": f"get_{guess}", "arguments": {"item": item}}}
                messages = [
                    {"role": "system", "content": assistant.instructions},
                    {"role": "user", "content": question},
                    {"role": "assistant", "content": "", "tool_calls": [call]},
                ]
                chats.append({"messages": messages, "tools": TOOLS})
for name, rows in (("tasks.jsonl", tasks), ("chats.jsonl", chats)):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
