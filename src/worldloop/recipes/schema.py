"""Every setting of a recipe. The docstrings are the reference in docs/recipes.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from worldloop.envs.base import DEFAULT_TIMEOUT, DEFAULT_WORKER_RESETS, EnvSpec
from worldloop.envs.names import check_address, is_address, split_adapter
from worldloop.envs.tasks import WHOLE, Part
from worldloop.episode import Representation
from worldloop.errors import suggest
from worldloop.reasoning.strategies import STATEMENT_FIELDS, STRATEGIES
from worldloop.recipes.algorithm import GROUP_BASED, AlgorithmSettings
from worldloop.recipes.cluster import ClusterSettings
from worldloop.recipes.rewards import RewardSettings
from worldloop.recipes.sections import Count, Named, Positive, Section, Share, Weight, Whole, aliased
from worldloop.recipes.sources import ModelSource, TemplateArguments

NANO = "nano"
_SFT_ONLY = ("expert_share", "state_only_share")

Technique = Literal[
    "kv_reuse",
    "shared_prompts",
    "shared_prefixes",
    "continuous_batching",
    "packed_weights",
    "lean_layers",
    "chunked_logits",
    "sampled_values",
    "compact_tower",
    "kept_memory",
    "episode_cache",
    "flash_attention",
    "flash_tower",
    "decode_kernel",
    "cuda_graphs",
]


class LoraSettings(Section):
    rank: Count = 16
    """Rank of the adapter on each linear layer that is not frozen."""
    alpha: Positive = 32.0
    """The adapter's output is scaled by alpha / rank."""
    target_modules: list[str] = []
    """Adapt only the layers whose names end in one of these, such as `[q_proj, v_proj]`. `*` is any text."""


class NanoSettings(Section):
    width: Annotated[int, Field(ge=32, multiple_of=32)] = 96
    """Hidden size of the text model, with one attention head per 32."""
    layers: Count = 3
    """Layers of the text model. The vision tower has one."""
    patches: Count = 4
    """An image becomes `patches` by `patches` tokens. Match it to the board's size."""
    patch_pixels: Count = 8
    """The side of a patch, after the image is scaled."""
    corpus: Count = 200
    """Scripted episodes of each environment, from which its vocabulary and its colour statistics are taken."""
    copying: bool = False
    """Start with attention heads that copy from the context, as tools' ids need. It takes a width of 128 or more."""
    split_numbers: bool = False
    """Keep every number apart from the punctuation before it, so that it is the same tokens wherever it is copied."""

    @model_validator(mode="after")
    def _room_to_copy(self) -> Self:
        if self.copying and (self.width < 128 or self.layers < 2):
            raise ValueError("copying needs a width of 128 or more, and 2 layers or more")
        return self


class ModelSettings(Named):
    name: str
    """A hub id, a folder, a run or any of its checkpoints, or `nano`."""
    revision: str | None = None
    """The hub's branch, tag or commit to load."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model. Set it only for code that you have read."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N`, or `mps` for an Apple GPU, which has not been run. `auto` takes CUDA if there is one."""
    dtype: Literal["auto", "fastest", "float32", "bfloat16"] = "auto"
    """The type to compute in. `auto` is bfloat16 on CUDA, and `fastest` also on a CPU that has instructions for it."""
    lora: LoraSettings | None = None
    """Train an adapter. Without one, the weights themselves are trained."""
    quantization: Literal["4bit"] | None = None
    """Under `lora`, keep the text model's frozen weights in 4 bits (QLoRA). It needs the extra `bitsandbytes`."""
    freeze_vision: bool | None = None
    """Leave the vision tower and its projector alone. By default, true except for `nano`."""
    processor: dict[str, Any] = {}
    """Arguments for the model's processor, such as `do_image_splitting: false`."""
    template: TemplateArguments = {}
    """Arguments for the model's chat template, such as `enable_thinking: false`."""
    fast: bool = True
    """Reuse KV, share prefixes and cache images, if a start-up check agrees with the plain path."""
    without: list[Technique] = aliased("without", [])
    """Techniques of the fast path to turn off, such as `[kv_reuse]`. docs/performance.md names them."""
    nano: NanoSettings = NanoSettings()
    """The shape of `nano`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.quantization and not self.lora:
            raise ValueError("weights in 4 bits cannot be trained; add an adapter, as in model.lora.rank=16")
        return self


class EnvSettings(Named):
    name: str
    """A built-in name, `path/to/file.py:Class`, `package.module:Class`, or [an adapter's](adapters.md)."""
    options: dict[str, Any] = {}
    """Arguments for the class."""
    weight: Positive = 1.0
    """Training tasks are drawn in proportion to it."""
    max_turns: Count | None = None
    """Replaces the environment's own limit on turns."""
    actions_per_turn: Count | None = None
    """Replaces the environment's own limit on actions in a reply."""
    timeout: Positive = DEFAULT_TIMEOUT
    """Seconds that one call may take before its episode fails."""
    workers: Whole = 0
    """Run it in this many processes, one instance in each. With 0, all instances live in the trainer's process."""
    worker_resets: Count = DEFAULT_WORKER_RESETS
    """A worker is replaced after this many resets, which frees whatever it has leaked."""

    @field_validator("name")
    @classmethod
    def _no_secret(cls, name: str) -> str:
        if is_address(target := split_adapter(name)[1]):
            check_address(target, "a server's address")
        return name

    def spec(self, label: str = "") -> EnvSpec:
        return EnvSpec(label=label, **dict(self))


class StageEnvSettings(EnvSettings):
    """One of a stage's `envs`. What it leaves out comes from the recipe's environment of the same name."""

    inherit: bool = True
    timeout: Positive | None = None  # type: ignore[assignment]
    workers: Whole | None = None  # type: ignore[assignment]
    worker_resets: Count | None = None  # type: ignore[assignment]

    @classmethod
    def _complete(cls, data: Any) -> Any:
        data = dict(data) if isinstance(data, EnvSettings) else data
        if isinstance(data, dict) and data.keys() == EnvSettings.model_fields.keys():
            # Release 15f68f7 stored every key, and a default there stood for the recipe's own value.
            return {key: value for key, value in data.items() if value != EnvSettings.model_fields[key].default}
        return data


class AgentSettings(Section):
    strategy: str = "world_modeling"
    """`no_think`, `free_think`, `state_estimation`, `transition_modeling`, `world_modeling`, `tool_call` or `raw`."""
    representation: Representation = "natural"
    """How states are written: `natural`, `symbolic` or `structured`."""
    context: Literal["history", "turn"] = "history"
    """`history` keeps the whole episode in one sequence. `turn` shows the instructions and the latest observations."""
    window: Count = 1
    """How many observations `turn` shows."""
    images: Count | None = None
    """Show only this many of an episode's latest images, with all its text. By default, all of them."""
    coordinates: Literal["screen", "resized"] | list[Count] = "screen"
    """The [points in actions](screens.md#coordinates): the screen's pixels, those after the processor, or a grid."""
    max_tokens: Count = 200
    """Tokens in a reply. A longer one is truncated, and counted."""
    max_context: Count | None = None
    """Tokens in a sequence, if fewer than the model allows. An episode ends before an observation that does not fit."""
    temperature: Weight = 0.7
    """Sampling temperature. 0 is greedy, which cannot be used for RL."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: Count | None = None
    """Sample from this many likeliest tokens."""
    stop: list[str] = []
    """End a reply once it has written one of these, such as `["</answer>"]`. The reply keeps that text."""

    @field_validator("coordinates", mode="before")
    @classmethod
    def _name_or_grid(cls, given: Any) -> Any:
        is_grid = isinstance(given, list | tuple) and [type(side) is int and side > 0 for side in given] == [True] * 2
        if not is_grid and given not in ("screen", "resized"):
            raise ValueError("coordinates is screen, resized, or a grid's width and height, as in [1000, 1000]")
        return list(given) if is_grid else given

    @field_validator("stop", mode="before")
    @classmethod
    def _short_strings(cls, stop: Any) -> Any:
        stop = [stop] if isinstance(stop, str) else stop
        if isinstance(stop, list) and not all(isinstance(one, str) and 0 < len(one) <= 64 for one in stop):
            raise ValueError('each stop string has 1 to 64 characters, as in ["</answer>"]')
        return stop

    @field_validator("strategy")
    @classmethod
    def _known_strategy(cls, name: str) -> str:
        if name not in STRATEGIES:
            raise ValueError(f'unknown strategy "{name}"; {suggest(name, STRATEGIES)}')
        return name


class TeacherSettings(ModelSource):
    threshold: float = 0.7
    """`sft`: the least reward, the environment's own, at which a task's best episode is kept."""
    weight: Positive = 1.0
    """`rl`: each token's advantage gains this times the teacher's log-probability less the student's."""


class Stage(Section):
    kind: Literal["cpt", "sft", "rl"]
    """`cpt` learns whole trajectories, `sft` demonstrations or a teacher's play, and `rl` the model's own."""
    name: str = ""
    """For logs and overrides. By default, its kind."""
    steps: Whole
    """Steps to take, unless `passes` is given. 0 skips the stage."""
    passes: Positive | None = None
    """Passes over the training tasks of a table, or of any finite environment. `steps` is then worked out from it."""
    tasks: Count = aliased("tasks", 32)
    """Tasks drawn at each step."""
    spare_tasks: Whole = 0
    """`rl` only: draw this many more, and stop once enough groups have finished. Runs then depend on timing."""
    envs: list[StageEnvSettings] = []
    """Train on these, for a curriculum. One that the recipe also has takes its settings, unless `inherit` is false."""
    env_defaults: dict[str, dict[str, Any]] = {}
    """With no `envs`: by name, options for those of the recipe's environments that have it and do not set them."""
    share: Annotated[float, Field(gt=0, le=1)] | None = aliased("share", None)
    """The share of the training tasks that this stage draws from. Stages that have one have no task in common."""
    group_size: Count = 1
    """Episodes of each task."""
    minibatch: Count | None = None
    """Episodes in each optimiser update. By default, all of the step's."""
    epochs: Count = aliased("epochs", 1)
    """Passes over each step's episodes."""
    lr: Positive
    """AdamW's learning rate."""
    output_lr: Positive | None = None
    """The learning rate of the layer that gives the logits, if it is trained, and if not `lr`."""
    critic_lr: Positive | None = None
    """The critic's learning rate. By default `lr`, or for a value head at least 0.1 / the model's hidden size."""
    warmup: Whole = 0
    """Steps over which the learning rate rises from 0."""
    lr_decay: Share = 0.0
    """The share of the learning rate that is lost by the last step. For a `cosine` schedule, by default all of it."""
    lr_schedule: Literal["linear", "cosine"] = "linear"
    """The shape of that decay."""
    optimizer: Literal["adamw", "adamw_8bit", "whitened_muon"] = "adamw"
    """`adamw_8bit` has a quarter of the state, on one rank. [`whitened_muon`](models.md#whitened-muon) is for LoRA."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """AdamW's decay of its second moment."""
    weight_decay: Weight = 0.0
    """AdamW's weight decay."""
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    expert_share: Share = 1.0
    """`sft` only: the share of turns that the expert plays. The rest are random. Statements are always true."""
    state_only_share: Share = 0.0
    """`sft` only: the share of episodes that are learned only up to their first stated state, which costs far less."""
    teacher: TeacherSettings | None = None
    """A model or `self`. `sft` learns its best episode of each task, and `rl` [distils](algorithms.md) it."""
    documents: list[str] = []
    """`cpt` only: plain text to mix in, as files or folders."""
    passages: Count = 2
    """Passages of 2 kB from `documents` in each step."""
    algorithm: AlgorithmSettings | None = None
    """`rl` only. By default, `bi_level_ppo`."""
    loss: str | None = None
    """[Your own loss](extending.md#a-loss) as `file.py:function`, in place of the clipped surrogate or the NLL."""
    test: bool = True
    """Play the test tasks after this stage. The last stage, and the one before RL, always do."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("kind") not in ("cpt", "sft", "rl"):
            return data
        algorithm = data.get("algorithm") or ({} if data["kind"] == "rl" else None)
        uncounted = {"steps": 1} if data.get("passes") else {}  # until the environments are open
        decay = {"lr_decay": 1.0} if data.get("lr_schedule") == "cosine" else {}
        return {**uncounted, **decay, **data, "name": data.get("name") or data["kind"], "algorithm": algorithm}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        kinds = {"algorithm": "rl", "spare_tasks": "rl", "documents": "cpt"} | dict.fromkeys(_SFT_ONLY, "sft")
        for key, kind in kinds.items():
            if self.kind != kind and getattr(self, key) != Stage.model_fields[key].default:
                article = "a" if self.kind == "cpt" else "an"
                raise ValueError(f"{article} {self.kind} stage takes no {key}; remove it, or set kind to {kind}")
        if self.teacher and self.kind == "cpt":
            raise ValueError("a cpt stage takes no teacher; remove it, or set kind to sft")
        if self.algorithm and self.algorithm.advantage == "none" and not self.teacher:
            raise ValueError("with the advantage none, only a teacher gives a gradient; name one")
        if self.algorithm and self.algorithm.replay and self.teacher:
            raise ValueError("with a teacher, every episode has an advantage; remove replay")
        if self.algorithm and self.algorithm.noise and self.group_size < 2:
            raise ValueError("noise is for half of each group; set group_size to 2 or more")
        if self.teacher and self.expert_share != 1:
            raise ValueError("a stage with a teacher has no scripted turns; remove expert_share")
        if self.algorithm and self.algorithm.compares_episodes and self.group_size < 2:
            comparer = self.algorithm.name if self.algorithm.advantage in GROUP_BASED else "the filter"
            raise ValueError(f"{comparer} compares episodes of one task; set group_size to 2 or more")
        return self


class EvaluationSettings(Section):
    episodes: Count = 200
    """Test tasks of each environment, played after each stage."""
    untrained: bool = True
    """Also play them before any stage has taught whole replies. A recipe with no sft before RL always does."""
    greedy: bool = True
    """Also play them greedily, before RL and at the end."""
    controls: bool | None = None
    """At the end, also score the best constant answer, and blanked images. By default, unless an API model is used."""
    every: Whole = 50
    """Steps between validations. The last step has one too. 0 turns them off."""
    validation_episodes: Count = 64
    """Validation tasks of each environment."""
    temperature: Weight | None = None
    """For validation and tests, if not the agent's own."""
    envs: list[EnvSettings] = []
    """Score on these, such as the real game. The training environments' score is then reported as claimed."""


class RecordSettings(Section):
    """How trajectories are recorded from an environment, for a world model to learn from."""

    env: EnvSettings
    """A text environment."""
    model: ModelSource = ModelSource(name="expert")
    """Who plays: a model, `expert` or `random`."""
    expert_share: Share | None = None
    """In place of `model`: the expert plays this share of the turns, and the rest are random."""
    episodes: Count = 100
    """Episodes in all."""
    held_out: Whole | None = None
    """How many of them are on validation tasks, and again on test tasks. By default, a tenth."""
    agent: AgentSettings = AgentSettings(strategy="free_think", max_tokens=1024)
    """How a model is prompted and sampled."""
    concurrency: Count = 16
    """Episodes that run at once."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.expert_share is not None and self.model.name not in ("expert", "random"):
            raise ValueError("expert_share mixes the expert with random play, and takes no model; remove one of them")
        if 2 * (self.held_out or 0) > self.episodes:
            raise ValueError("held_out counts twice, for validation and the test; make it half of episodes or less")
        return self


class MemorySettings(Section):
    train_tokens: Count = aliased("train_tokens", 4096)
    """Tokens in a micro-batch of the learner, or in the prefixes that several share. It never changes the gradient."""
    sample_tokens: Count = 32768
    """Distinct tokens, context included, in a batch of the sampler."""
    cache_tokens: Count = 65536
    """Tokens of KV that are kept between turns. Past this, those that were used longest ago go."""
    kv_share: Annotated[float, Field(ge=0, lt=1)] = 0.6
    """On a GPU, the share of the free memory that the sampler takes for KV, in place of those two. 0 keeps to them."""
    image_cache_mb: Whole = 256
    """Megabytes of encoded images to keep."""
    image_disk_mb: Whole = 4096
    """Megabytes of a table's encoded images to keep on the disk for later runs, for each frozen tower."""
    concurrency: Count = 256
    """Episodes that run at once."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass."""


class WandbSettings(Named):
    name: str
    """The project. The run takes its folder's name."""
    entity: str | None = None
    """The team, if not your own account."""
    offline: bool = False
    """Only write to the run's `wandb` folder, for `wandb sync` to send later."""


class LoggingSettings(Section):
    checkpoint_every: Count = 50
    """Steps between checkpoints. Each validation and each stage's end also saves one."""
    keep_checkpoints: Count = 2
    """How many of the latest to keep, beside the best."""
    sample_episodes: Whole = 8
    """Episodes stored from each validation and test, and from training at each checkpoint."""
    max_episodes: Whole = 400
    """Episodes stored in all. Past this, they are thinned evenly over the run."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run's `tensorboard` folder."""
    wandb: WandbSettings | None = None
    """Also send them to Weights & Biases. A project's name alone will do."""


class Recipe(Section):
    """A validated recipe, as `load_recipe` returns it. docs/recipes.md lists its settings."""

    version: Literal[1] = 1
    """The format's version."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds new weights, the order of training tasks and sampling."""
    model: ModelSettings
    """The model to train."""
    envs: Annotated[list[EnvSettings], Field(min_length=1)]
    """The environments to mix."""
    record: RecordSettings | None = None
    """First record trajectories, for a `next_observation` or `logs` that names no `data`."""
    world_model: "Recipe | None" = None
    """First run this recipe, for a `simulator` that names no `model`. Its seed is this one's, unless it has its own."""
    agent: AgentSettings = AgentSettings()
    """How the model is prompted and sampled."""
    rewards: RewardSettings = RewardSettings()
    """What RL rewards."""
    stages: Annotated[list[Stage], Field(min_length=1)]
    """What to do, in order."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """Held-out scores."""
    memory: MemorySettings = MemorySettings()
    """Budgets."""
    cluster: ClusterSettings = ClusterSettings()
    """[Many GPUs and machines](scaling.md)."""
    logging: LoggingSettings = LoggingSettings()
    """What the run folder keeps."""
    max_failure_share: Share = 0.25
    """The run saves and stops when more than this share of a step's episodes fail."""

    @model_validator(mode="before")
    @classmethod
    def _pass_the_seed_on(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("world_model"), dict) and "seed" in data:
            return {**data, "world_model": {"seed": data["seed"], **data["world_model"]}}
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, field in STATEMENT_FIELDS.items():
            if getattr(self.rewards, name) and field not in STRATEGIES[self.agent.strategy].fields:
                raise ValueError(
                    f"rewards.{name} rewards <{field}>, which the strategy {self.agent.strategy} does not write; "
                    f"set rewards.{name}=0 or change agent.strategy"
                )
        states = STATEMENT_FIELDS["state"] in STRATEGIES[self.agent.strategy].fields
        if not states and any(stage.state_only_share for stage in self.stages):
            raise ValueError(
                f"state_only_share needs a stated state, which the strategy {self.agent.strategy} does not write; "
                "set it to 0 or change agent.strategy"
            )
        if self.agent.temperature == 0 and any(stage.kind == "rl" for stage in self.stages):
            raise ValueError("RL has to sample; set agent.temperature above 0")
        names = [stage.name for stage in self.stages]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f'two stages are named "{repeated}"; give each a name of its own')
        if sum(stage.share or 0 for stage in self.stages) > 1 + 1e-9:
            raise ValueError("the stages' task_fraction values add up to more than 1; lower them")
        replayed = [env for stage in self.stages if stage.kind == "cpt" for env in stage.envs or self.envs]
        if any(env.name != "next_observation" for env in replayed):
            raise ValueError("a cpt stage learns from trajectories, so each of envs must be next_observation")
        if self.rewards.process and self.agent.strategy == "no_think":
            raise ValueError("rewards.process reads the reasoning, and no_think has none; change agent.strategy")
        if self.rewards.length and any(stage.kind == "rl" and stage.group_size < 2 for stage in self.stages):
            raise ValueError("rewards.length compares episodes of one task; set group_size to 2 or more")
        if self.cluster.uses_vllm and (self.agent.top_p < 1 or self.agent.top_k):
            raise ValueError(
                "vLLM gives log-probabilities after top_p and top_k, which are not the policy's; "
                "set agent.top_p=1 and agent.top_k=null"
            )
        if self.cluster.uses_vllm and self.model.quantization:
            raise ValueError("vLLM would sample from other weights than the 4-bit ones; set model.quantization=null")
        if self.world_model and self.world_model.cluster != ClusterSettings():
            raise ValueError("world_model runs on the outer recipe's cluster; move its settings there")
        return self

    def inner(self) -> "Recipe":
        """The `world_model` recipe, on this one's cluster, without vLLM's servers, which hold the other model."""
        assert self.world_model is not None
        cluster = self.cluster.model_copy(update={"vllm": [], "start_vllm": False})
        return self.world_model.model_copy(update={"cluster": cluster})

    def env_specs(self) -> list[EnvSpec]:
        return labelled(self.envs)

    def stage_specs(self, stage: Stage) -> list[EnvSpec]:
        """The stage's own environments, if it has any, or the recipe's with its defaults, if it has those."""
        if stage.env_defaults and not stage.envs:
            options = [stage.env_defaults.get(env.name, {}) | env.options for env in self.envs]
            return labelled([e.model_copy(update={"options": own}) for e, own in zip(self.envs, options, strict=True)])
        return labelled([_over(own, [env for env in self.envs if env.name == own.name]) for own in stage.envs])

    def test_specs(self) -> list[EnvSpec]:
        """The environments to score on, if they are not those of training."""
        return labelled(self.evaluation.envs)

    def part_of(self, index: int) -> Part:
        """Where a stage's training tasks lie."""
        start, share = sum(stage.share or 0 for stage in self.stages[:index]), self.stages[index].share
        return WHOLE if share is None else (start, start + share)


def _over(own: StageEnvSettings, namesakes: list[EnvSettings]) -> EnvSettings:
    base = namesakes[0] if own.inherit and len(namesakes) == 1 else EnvSettings(name=own.name)
    given = own.model_dump(exclude={"inherit"}, exclude_none=True)
    return base.model_copy(update=given | {"options": base.options | own.options})


def labelled(envs: list[EnvSettings]) -> list[EnvSpec]:
    """The environments' specs, with a number in the label of any whose name recurs."""
    labels = [env.spec().label for env in envs]
    return [
        env.spec(label if labels.count(label) == 1 else f"{label}-{index + 1}")
        for index, (env, label) in enumerate(zip(envs, labels, strict=True))
    ]
