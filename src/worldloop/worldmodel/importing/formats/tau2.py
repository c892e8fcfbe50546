"""tau2-bench's results, in which each of the `simulations` is one trial of a task."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from worldloop.records.messages import LogModel
from worldloop.records.values import find
from worldloop.worldmodel.importing.formats import chat
from worldloop.worldmodel.importing.formats.base import objects_at, task_id_of
from worldloop.worldmodel.importing.run import LoggedRun


class Simulation(LogModel):
    messages: list[dict[str, Any]]


def holds_records(value: Any) -> bool:
    return isinstance(find(value, "simulations"), list)


def records_in(results: Any) -> Iterator[Any]:
    environment = find(results, "info.environment_info")
    return ({"environment_info": environment, **one} for one in objects_at(results, "simulations"))


def matches(record: Any) -> bool:
    return isinstance(record, dict) and {"task_id", "reward_info", "messages"} <= record.keys()


def read(record: Any) -> LoggedRun:
    simulation = Simulation.model_validate(record)
    messages = [one for message in simulation.messages for one in objects_at(message, "tool_messages") or [message]]
    tools = find(record, "environment_info.tool_defs")
    conversation = {
        "id": find(record, "id"),
        "system": find(record, "policy", "environment_info.policy"),
        "tools": [_schema(tool) for tool in tools.values()] if isinstance(tools, dict) else tools,
        "reward": find(record, "reward_info.reward"),
        "messages": [_as_chat(message) for message in messages if message.get("requestor") != "user"],
    }
    run = chat.read(conversation, source="tau2")
    task_id = "/".join(filter(None, [str(find(record, "environment_info.domain_name") or ""), task_id_of(record)]))
    return replace(run, trajectory=replace(run.trajectory, task_id=task_id), link=None)


def _schema(tool: Any) -> dict[str, Any]:
    return {"name": find(tool, "name"), "description": find(tool, "doc"), "parameters": find(tool, "params")}


def _as_chat(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message in OpenAI's form. The simulated user may have tools too, whose calls are not the agent's."""
    if message.get("role") == "user":
        return {**message, "tool_calls": None}
    return {**message, "tool_call_id": message.get("id")} if message.get("role") == "tool" else message
