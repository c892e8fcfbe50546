"""An estimate of the memory that each device needs, and the settings that would make a recipe fit on a GPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from worldloop.episode import Episode, Message, Tokens
from worldloop.errors import UsageError
from worldloop.inference.kernel_checks import Heads
from worldloop.inference.kv_cache import bytes_per_token
from worldloop.models.flash import KEPT_COPIES
from worldloop.models.logprobs import CHUNK_LOGITS
from worldloop.models.lora import FOUR_BIT_BYTES, quantized_layers
from worldloop.models.policy_model import PolicyModel
from worldloop.models.vision import GPU_BATCH_TOKENS
from worldloop.recipes.loading import with_overrides
from worldloop.recipes.schema import Recipe, Stage
from worldloop.rollout.agent import Agent
from worldloop.training.learner import useful_tokens
from worldloop.training.optimizers import state_for_each_weight

Bytes = dict[str, int]

USABLE_SHARE = 0.9  # of a GPU's memory. CUDA itself and fragmentation take the rest.
_FLOAT32 = 4
_LOGIT_COPIES = 3  # the logits, their softmax and a gradient
_FEWEST_TOKENS = 1024  # that a suggestion leaves in a context


def ranks_map_weights(recipe: Recipe) -> bool:
    """Whether the learner's ranks leave the whole model in its files. FSDP cannot shard weights that are in 4 bits."""
    return not recipe.cluster.learners_sample and not recipe.model.quantization


@dataclass(frozen=True)
class Lengths:
    """The tokens of the longest sequence, and the placeholder tokens of the largest image."""

    sequence: int = 0
    image: int = 0

    @classmethod
    def of(cls, episodes: Iterable[Episode], agent: Agent, policy: PolicyModel) -> "Lengths":
        """As if each episode took all its turns, with its largest observation and the longest reply at each."""
        sequence = image = 0
        for episode in episodes:
            if episode.chat:
                whole = policy.renderer.encode(episode.chat.messages, episode.tools)
                sequence, image = max(sequence, len(whole)), max([image, *(span.length for span in whole.image_spans)])
                continue
            seen = [*(turn.observation for turn in episode.turns), *filter(None, [episode.last_observation])]
            if not seen:
                continue
            own, encode = agent.required_to_use(episode.strategy), policy.renderer.encode
            if call := next((turn.call for turn in episode.turns), None):
                first = encode(call.messages, call.tools)
            else:
                first = encode(own.messages(replace(episode, turns=(), last_observation=seen[0])), own.tools(episode))
            later: list[Tokens] = [encode([Message("user", one)]) for one in seen[1:] or seen]
            turns, reply = episode.max_turns or len(seen), own.sampling.max_tokens
            each = max(map(len, later)) + (0 if own.window else reply)
            sequence = max(sequence, len(first) + (min(own.window or turns, turns) - 1) * each + reply)
            image = max([image, *(span.length for tokens in (first, *later) for span in tokens.image_spans)])
        return cls(sequence, image)


@dataclass(frozen=True)
class MemoryEstimate:
    """Estimates memory on a `kind` of device with `ranks` learners. `policy` needs only the shapes of its weights."""

    recipe: Recipe
    policy: PolicyModel
    kind: str
    ranks: int
    lengths: Lengths = Lengths()

    @property
    def longest(self) -> int:
        return min(self.lengths.sequence, self.policy.context_limit(self.recipe.agent.max_context))

    def learner(self) -> Bytes:
        """A learner's memory, as it loads or in the stage that needs most."""
        phases = [*map(self._learner_in, self._stages), {"loading": self.loading}]
        return max(phases, key=lambda parts: sum(parts.values()))

    def worker(self) -> Bytes:
        """A rollout worker's memory, which is empty unless workers hold the model."""
        if not self.recipe.cluster.workers or self.recipe.cluster.vllm:
            return {}
        weights = self._frozen + self._trained + self._autocast_copies
        return {"weights": weights, "KV cache": self._kv_cache} | self._for_images

    def between_updates(self) -> int:
        """What a learner keeps while another program samples."""
        return max(sum(self._state(stage).values()) for stage in self._stages) + self._for_images["image cache"]

    @property
    def loading(self) -> int:
        """The weights that are on the device at once before they are sharded, for the start-up check."""
        if not self._is_mapped:
            return self._frozen + self._trained + self._autocast_copies
        layers = [_size(layer.parameters()) for layer in self.policy.decoder_layers]
        return _size(self.policy.model.parameters()) - sum(layers) + max(layers, default=0)

    @property
    def _stages(self) -> Sequence[Stage]:
        return [stage for stage in self.recipe.stages if stage.steps] or self.recipe.stages

    @property
    def _budget(self) -> int:
        return useful_tokens(self.recipe.memory.train_tokens, self.policy.config, self.kind)

    @property
    def _is_mapped(self) -> bool:
        return self.ranks > 1 and ranks_map_weights(self.recipe)

    def _state(self, stage: Stage) -> Bytes:
        algorithm, shards = stage.algorithm, min(self.recipe.cluster.shard_over or self.ranks, self.ranks)
        models = 2 if algorithm and algorithm.has_critic and algorithm.critic == "model" else 1
        trained = models * (self._trained // shards)
        return {
            "frozen weights": models * self._frozen // shards if self._is_mapped else self._frozen,
            "trained weights": trained,
            "optimiser state": int(trained * state_for_each_weight(stage.optimizer, self.recipe.model.lora)),
        }

    def _learner_in(self, stage: Stage) -> Bytes:
        samples, sharded, budget = self.recipe.cluster.learners_sample, self.ranks > 1, self._budget
        parts = self._state(stage)
        parts |= {
            "gradients": parts["trained weights"],
            "weights in use": self._gathered if sharded else self._autocast_copies,
            "sampler's weights": self._trained * (sharded and samples),
        }
        # A longer sequence is a micro-batch by itself. In one process, a shared prefix is held beside a micro-batch.
        tokens = max(budget, self.longest) + (0 if sharded else budget)
        update = {"activations": self.activations(tokens) + self._logits, "attention": self._attention(tokens)}
        sampling = {"KV cache": self._kv_cache * samples}  # which is freed for the update
        if self.recipe.cluster.start_vllm:  # It sleeps during the update.
            sampling = {"vLLM": self._vllm}
        return parts | self._for_images | max(update, sampling, key=lambda phase: sum(phase.values()))

    def activations(self, tokens: int) -> int:
        """What a micro-batch keeps for its backward pass. A trained tower counts as if every token were an image's."""
        total = self._kept(self.policy.config, tokens)
        if not self.policy.images.frozen and self._tower:
            total += self._kept(self._tower, tokens * self._patches_per_token)
        return total

    def _kept(self, config: Any, tokens: int) -> int:
        layers, layer = getattr(config, "depth", None) or config.num_hidden_layers, self._layer_bytes(config)
        if self.recipe.memory.activation_checkpointing:
            return tokens * (layers * config.hidden_size * _FLOAT32 + layer)
        return tokens * layers * layer

    def _layer_bytes(self, config: Any) -> int:
        """Two norms' inputs; their outputs, and six of attention; and four of the MLP, of which LoRA keeps two."""
        width = config.hidden_size
        inner = getattr(config, "intermediate_size", None) or 4 * width
        is_lean = self.policy.adapter and not self.recipe.model.quantization
        return 2 * width * _FLOAT32 + (8 * width + (2 if is_lean else 4) * inner) * self._item

    def _attention(self, tokens: int) -> int:
        """The keys and values that are gathered along paths, and on a GPU without flash attention the masks."""
        config, model = self.policy.config, self.recipe.model
        layers = 1 if self.recipe.memory.activation_checkpointing else config.num_hidden_layers
        heads = Heads.of(config)
        gathered = KEPT_COPIES * tokens * 2 * heads.keys * heads.size * self._item
        has_flash = self._item < _FLOAT32 and model.fast and "flash_attention" not in model.without
        return layers * (gathered + (self.kind == "cuda" and not has_flash) * self.longest**2 * self._item)

    @property
    def _item(self) -> int:
        return self.policy.dtype.itemsize

    @property
    def _tower(self) -> Any:
        return getattr(self.policy.model.config, "vision_config", None)

    @property
    def _patches_per_token(self) -> int:
        merge = getattr(self._tower, "spatial_merge_size", None) or getattr(self.policy.model.config, "scale_factor", 1)
        return merge**2

    @property
    def _trained(self) -> int:
        return _size(self.policy.trainable().values())

    @property
    def _frozen(self) -> int:
        model = self.policy.model
        small = [layer.weight for layer in quantized_layers(model).values()] if self.recipe.model.quantization else []
        saved = _size(small) - int(sum(weight.numel() for weight in small) * FOUR_BIT_BYTES)
        return _size(model.parameters()) - self._trained - saved

    @property
    def _autocast_copies(self) -> int:
        return 0 if self._item == _FLOAT32 else self._trained // 2

    @property
    def _gathered(self) -> int:
        """All that is outside the decoder's layers and two of those, whole, with their gradients."""

        def size(module: Any) -> int:
            trained, frozen = (
                sum(p.numel() for p in module.parameters() if p.requires_grad == x) for x in (True, False)
            )
            return trained * (2 * self._item + _FLOAT32) + frozen * 2 * self._item * self._is_mapped

        layers = list(map(size, self.policy.decoder_layers))
        return size(self.policy.model) - sum(layers) + 2 * max(layers, default=0)

    @property
    def _logits(self) -> int:
        most = max(self._budget, self.longest) * len(self.policy.head.weight)
        return min(most, CHUNK_LOGITS[self.kind]) * _FLOAT32 * _LOGIT_COPIES

    @property
    def _kv_cache(self) -> int:
        """The least that it takes. On a GPU, `memory.kv_share` gives it more where memory is free."""
        memory = self.recipe.memory
        between_turns = 0 if self.kind == "cuda" and memory.kv_share else memory.cache_tokens
        return (max(memory.sample_tokens, self.longest) + between_turns) * bytes_per_token(self.policy)

    @property
    def _vllm(self) -> int:
        """Its own copy of the weights, and KV for one context of the most tokens that are allowed, as it requires."""
        weights = sum(weight.numel() for weight in self.policy.model.parameters()) * self._item
        return weights + self.policy.context_limit(self.recipe.agent.max_context) * bytes_per_token(self.policy)

    @property
    def _for_images(self) -> Bytes:
        """A trained tower's cache holds pixels, in CPU RAM. A frozen one holds one layer's activations at a time."""
        frozen, sees = self.policy.images.frozen, bool(self.policy.renderer.placeholder_ids)
        cache = self.recipe.memory.image_cache_mb * 2**20 * (sees and (frozen or self.kind == "cpu"))
        tokens = (
            max(self.lengths.image, GPU_BATCH_TOKENS * (self.kind == "cuda")) if frozen and self.lengths.image else 0
        )
        encoding = tokens * self._patches_per_token * self._layer_bytes(self._tower) if tokens and self._tower else 0
        return {"image cache": cache, "image encoding": encoding}


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def settings_that_fit(recipe: Recipe, ranks: int, longest: int, fits: Callable[[Recipe], bool]) -> list[str] | None:
    """Overrides with which the recipe `fits`, none of which can be left out, or None if there are none."""

    def works(overrides: dict[str, object]) -> bool:
        try:
            return fits(with_overrides(recipe, [f"{key}={value}" for key, value in overrides.items()]))
        except UsageError:  # The recipe or the model does not allow one of them.
            return False

    chosen: dict[str, object] = {}
    for saving in _savings(recipe, ranks, longest):
        if works(chosen := chosen | saving):
            for key in reversed(list(chosen)):
                if works(fewer := {other: value for other, value in chosen.items() if other != key}):
                    chosen = fewer
            return [f"{key}={value}" for key, value in chosen.items()]
    return None


def _savings(recipe: Recipe, ranks: int, longest: int) -> Iterator[dict[str, object]]:
    """Changes that save memory: first those that leave the results as they are, and last those that change the task."""

    def halved(key: str, tokens: int, least: int) -> Iterator[dict[str, object]]:
        while (tokens := tokens // 2) >= least:
            yield {key: tokens}

    memory, model = recipe.memory, recipe.model
    yield {"memory.activation_checkpointing": "true"}
    yield from halved("memory.micro_batch_tokens", memory.train_tokens, min(max(longest, 256), _FEWEST_TOKENS))
    yield from halved("memory.sample_tokens", memory.sample_tokens, 8 * _FEWEST_TOKENS)
    if recipe.cluster.start_vllm and longest:  # vLLM keeps room for the longest context that is allowed.
        yield {"agent.max_context": min(recipe.agent.max_context or 2 * longest, 2 * longest)}
    yield {"model.freeze_vision": "true"}
    critics = [i for i, stage in enumerate(recipe.stages) if stage.algorithm and stage.algorithm.critic == "model"]
    yield {f"stages.{index}.algorithm.critic": "head" for index in critics}
    if not model.lora and ranks == 1:
        yield {f"stages.{index}.optimizer": "adamw_8bit" for index in range(len(recipe.stages))}
    yield {"model.lora.rank": model.lora.rank if model.lora else 16}
    if not recipe.cluster.uses_vllm:
        yield {"model.quantization": "4bit"}
    yield from halved("agent.max_context", longest, _FEWEST_TOKENS)
