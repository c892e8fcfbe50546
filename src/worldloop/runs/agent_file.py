"""All that it takes to prompt a trained model and to read its replies, with no environment at hand."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Tasks, draw
from worldloop.reasoning.tool_calls import flat_tools
from worldloop.recipes.schema import AgentSettings, Recipe
from worldloop.recipes.validation import validate
from worldloop.rollout.agent import Agent
from worldloop.runs.files import encode, read_record, write_text

NAME = "worldloop_agent.json"


class Prompt(BaseModel):
    """What one environment has the agent told. `rules` are its own `instructions`, and `form` is what follows them."""

    rules: str
    form: str
    strategy: str | None
    actions_per_turn: int
    separator: str
    lenient: bool
    tools: list[dict[str, Any]]

    def instructions(self, rules: str | None = None) -> str:
        """The system prompt, with other `rules` if they are given."""
        rules = (self.rules if rules is None else rules).strip()
        return "\n".join(filter(None, [rules, "" if rules.endswith(self.form) else self.form]))


class AgentFile(BaseModel):
    """`template` has the chat template's arguments, and `prompts` each environment's prompt by its label."""

    agent: AgentSettings
    template: dict[str, Any]
    prompts: dict[str, Prompt]

    @classmethod
    async def of(cls, recipe: Recipe, mix: Sequence[Tasks], pool: EnvPool) -> Self:
        """Where instructions differ from task to task, those of one training task are kept."""
        prompts = {}
        for tasks in mix:
            (task,) = await (draw([tasks], 0, 0, 1, 1) if tasks.has("train") else tasks.first("test", 1))
            async with pool.borrow(tasks.spec) as handle:
                await handle.reset(task.seed)
                agent, env = Agent.from_settings(recipe.agent).required_to_use(handle.env.strategy), handle.env
                whole = agent.instructions(handle, await handle.state())
                prompts[tasks.spec.label] = Prompt(
                    rules=env.instructions,
                    form=whole.removeprefix(env.instructions.strip()).lstrip("\n"),
                    strategy=env.strategy,
                    actions_per_turn=handle.actions_per_turn,
                    separator=env.separator,
                    lenient=env.lenient,
                    tools=[dict(tool) for tool in handle.guard("tools", lambda: flat_tools(handle.env.tools))],
                )
        return cls(agent=recipe.agent, template=recipe.model.template, prompts=prompts)

    @classmethod
    def inside(cls, folder: Path) -> Self | None:
        path = folder / NAME
        return validate(cls, read_record(path), lambda _: str(path)) if path.is_file() else None

    def save(self, folder: Path) -> None:
        write_text(folder / NAME, encode(self.model_dump(mode="json"), indent=2))


def exported_settings(model: str) -> Mapping[str, Any]:
    """The agent's settings, if `model` is the folder of an export."""
    return dict(found.agent) if (found := AgentFile.inside(Path(model))) else {}
