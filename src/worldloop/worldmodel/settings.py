"""The options of the world-model environments. The docstrings are the reference in docs/recipes.md."""

from typing import Any, Literal, Self

from pydantic import model_validator

from worldloop.envs.tools.faults import Faults
from worldloop.recipes.sections import Count, Section, Weight, Whole
from worldloop.recipes.sources import ModelSource
from worldloop.worldmodel.trajectory import DomainName

Filter = Literal["short", "undeclared_tools", "no_action", "retry_loops", "unchanged"]


class Style(Section):
    history: Whole | None = None
    """Earlier turns to show. With fewer than all, the first one shown has the observation before it as its state."""
    outcomes: bool = False
    """Each observation ends with its reward and status, so that a simulator can predict them. It needs a recording."""
    tags: bool = True
    """Ask for the prediction inside tags. Turn it off for a model that has had only `cpt`, which teaches none."""
    changes: bool = False
    """In the domains with a screen, the model writes only the lines that change, and the screen is rebuilt."""
    grounding: Whole = 0
    """Show the logged turns that bear on the call, in up to this many tokens. They come from the training split."""


class JudgeSettings(ModelSource):
    prompts: str | None = None
    """A folder with `DOMAIN/judge_system_prompt.txt`, to use in place of the built-in prompts."""
    max_tokens: Count = 8192
    """Tokens in a verdict, reasoning included."""


class TaskSettings(Style):
    data: str | None = None
    """A file that `wm import` or `wm record` wrote. By default, the run's own recording."""
    turns: Literal["one", "all"] = "one"
    """Train on `one` turn of each trajectory, as RL needs, or on `all`. A held-out trajectory always has one."""
    silent_turns: bool = True
    """Also ask for turns with no output, such as a command that prints nothing. `cpt` learns them in any case."""
    without: list[Filter] = []
    """Training filters to turn off: `short`, `undeclared_tools`, `no_action`, `retry_loops`, `unchanged`."""
    loss_masking: bool = True
    """In `cpt`, turns that teach little are masked from the loss."""
    reasoning: bool = True
    """The expert writes a line of reasoning, made by rule, before the true observation."""
    judge: JudgeSettings | None = None
    """The model that scores by the rubric. Without one, the reward is the judge-free score."""
    baselines: bool = False
    """On held-out turns, also score a lenient reading of the reply, and a copy of the most similar training turn."""


class SimulatorSettings(Section):
    """The options of `simulator`, and of `wm serve`."""

    model: ModelSource | None = None
    """The world model. By default, the one that the recipe's `world_model` trains. `replay` only repeats the logs."""
    env: str | None = None
    """Take tasks from this real environment's `reset`. Its `step` is never called."""
    env_options: dict[str, Any] = {}
    """That environment's options."""
    listed_actions_only: bool = False
    """Refuse any action that is not in that environment's `actions`, so that an agent cannot win with nonsense."""
    data: str | None = None
    """Or take tasks, tools and initial states from this file of trajectories."""
    logs: str | None = None
    """The trajectories whose training split is replayed, and shown to the world model. By default, `data`."""
    replay: bool = True
    """Answer a call from the logs, where they have an answer that still holds."""
    read_only: list[str] = []
    """Tools that change nothing, besides those whose names begin with a verb such as `get` or `search`."""
    grounding: Whole | None = None
    """Tokens of logged turns in a prompt. By default as in `style` or in the world model's run, or else 2,000."""
    task: str | None = None
    """Or play this one task."""
    initial_state: str = ""
    """With `task`: what the world holds at the start. Only the world model sees it."""
    domain: DomainName = "text"
    """With `task`: its domain."""
    tools: list[dict[str, Any]] = []
    """The tools' schemas, for `task` and for trajectories whose log listed none."""
    instruction: str = ""
    """Tells the world model how to behave, throughout an episode."""
    turn_instructions: dict[str | int, str] = {}
    """The same for single turns, by their numbers from 1."""
    faults: dict[str, Any] | None = None
    """[Perturbations](control.md) at set rates, which become turns' instructions. Even `{}` adds `next_page`."""
    style: Style | None = None
    """`history`, `outcomes`, `changes` and `tags`, as it was trained. By default its run's, if it has one."""
    max_steps: Count | None = None
    """Actions after which the episode ends. By default the real environment's own limits apply, or else 10."""
    temperature: Weight = 0.6
    """The world model's sampling temperature."""
    max_tokens: Count = 2048
    """Tokens in one of its predictions, reasoning included."""
    rule: str | None = None
    """`file.py:function`, from the trajectory so far to a reward that ends the episode, or None to go on."""
    rubric: str | None = None
    """What the end state must be like, for tasks that have no rubric of their own."""
    judge: JudgeSettings | None = None
    """The model that scores the end state. The reward is the fraction of the rubric that is met."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if [self.env, self.data, self.task].count(None) != 2:
            raise ValueError("the simulator needs somewhere to start; give it one of env, data and task")
        if self.listed_actions_only and not self.env:
            raise ValueError("listed_actions_only needs env, whose list it is")
        if not all(str(turn).isdecimal() and int(turn) > 0 for turn in self.turn_instructions):
            raise ValueError("the keys of turn_instructions must be turns' numbers, from 1")
        Faults.read(self.faults)
        if (self.rubric and not self.judge) or (self.judge and not (self.rubric or self.data)):
            raise ValueError("a rubric and its judge go together; give both or neither")
        if self.rule and self.judge:
            raise ValueError("give the simulator a rule or a rubric, and not both")
        return self


class UserSettings(Section):
    env: str = "simulator"
    """The tool environment whose first observation is the user's request."""
    env_options: dict[str, Any] = {}
    """That environment's options."""
    user: ModelSource
    """The model that plays the user."""
    persona: str = ""
    """What the user is like, in words."""
    messages: Count = 6
    """The most times that the user answers the agent."""
    temperature: Weight = 0.7
    """The user's sampling temperature."""
    max_tokens: Count = 1024
    """Tokens in one of the user's messages, reasoning included."""


class LogsSettings(Section):
    data: str | None = None
    """A file that `wm import` or `wm record` wrote. By default, the run's own recording."""
    unjudged: bool = False
    """Also take runs whose log does not say whether they succeeded."""
