"""SWE-agent's `.traj` files. The turns are in `trajectory`; `history` repeats them, and adds the prompts."""

from typing import Any

from worldloop.records.messages import LogModel
from worldloop.records.values import find
from worldloop.worldmodel.importing.formats.base import id_of, text_of, verdict_of
from worldloop.worldmodel.importing.run import NO_RESULT, LoggedRun, shell_call
from worldloop.worldmodel.trajectory import Trajectory, Transition


class SweAgentStep(LogModel):
    action: str | None = None
    observation: str | None = None


class SweAgentMessage(LogModel):
    role: str
    content: Any = None
    is_demo: bool | None = None


class Log(LogModel):
    trajectory: list[SweAgentStep]
    history: list[SweAgentMessage] | None = None

    def first(self, role: str) -> str:
        messages = (message for message in self.history or () if message.role == role and not message.is_demo)
        return next((text_of(message.content) for message in messages), "")


def matches(record: Any) -> bool:
    step = find(record, "trajectory.0")
    return isinstance(step, dict) and "action" in step and "args" not in step and "source" not in step


def read(record: Any) -> LoggedRun:
    log = Log.model_validate(record)
    turns, left_out = [], []
    for step in log.trajectory:
        if step.action and step.observation is not None:
            turns.append(Transition(shell_call(step.action), step.observation))
        else:
            left_out.append(NO_RESULT if step.action else "a result with no call")
    trajectory = Trajectory(
        id_of(record),
        "swe",
        tuple(turns),
        task=log.first("user"),
        instructions=log.first("system"),
        success=verdict_of(record),
        source="swe_agent",
    )
    return LoggedRun(trajectory, tuple(left_out), states_domain=True)
