"""The start-up check that a model sees its images, and that each optimisation gives the plain path's results."""

import asyncio
import logging
from collections.abc import Sequence

import numpy as np
import torch
import transformers

from worldloop.episode import Clip, Message, Observation, Tokens, TokenTrace
from worldloop.errors import UsageError, first_line
from worldloop.inference.cache_engine import CacheEngine
from worldloop.inference.hf_engine import HfEngine
from worldloop.inference.kernel_checks import Heads, decode_error, flash_error
from worldloop.inference.scheduler import Scheduler
from worldloop.inference.tree_engine import TreeEngine
from worldloop.models.base import Request, Sampling
from worldloop.models.logprobs import Sample, logprobs, micro_batches, parity_is_lost
from worldloop.models.policy_model import CUDA_PATH, FAST_PATH, NEED_TREE_ATTENTION, Capability, PolicyModel
from worldloop.models.renderer import processor_errors
from worldloop.models.shared_prefix import Span, lay_out, span_inputs
from worldloop.recipes.schema import MemorySettings, ModelSettings

log = logging.getLogger(__name__)


_ON_TREE_ATTENTION: tuple[Capability, ...] = (
    "lean_layers",
    "packed_weights",
    "flash_attention",
    "decode_kernel",
    "cuda_graphs",
)
# If the whole fast path fails its check, these are tried in turn, each on top of those that have passed.
_CHECKED_APART: dict[Capability, frozenset[Capability]] = {
    **{name: frozenset({name}) for name in ("image_cache", "chunked_logits", "flash_tower")},
    "tree_attention": NEED_TREE_ATTENTION - set(_ON_TREE_ATTENTION),
    **{name: frozenset({name}) for name in (*_ON_TREE_ATTENTION, "episode_cache")},
}
_KERNEL_ERRORS = {"flash_attention": flash_error, "decode_kernel": decode_error}
_LARGEST_ERROR = {torch.float32: 1e-4, torch.bfloat16: 0.03}


def local_engine(policy: PolicyModel, memory: MemorySettings) -> Scheduler:
    """The fastest engine in this process that the policy allows."""
    if policy.uses("tree_attention"):
        return TreeEngine(policy, memory)
    return (CacheEngine if policy.uses("episode_cache") else HfEngine)(policy, memory)


def available(policy: PolicyModel) -> frozenset[Capability]:
    """The optimisations that the policy's device and type have."""
    if policy.device.type != "cuda":
        return FAST_PATH
    if policy.dtype != torch.bfloat16:
        return FAST_PATH | CUDA_PATH - {"flash_attention", "flash_tower"}
    return FAST_PATH | CUDA_PATH - (set() if policy.renderer.sees else {"flash_tower"})


async def enable_checked(
    policy: PolicyModel, settings: ModelSettings, memory: MemorySettings, max_context: int | None
) -> None:
    """Refuses a model that ignores its images. Then enables each optimisation that passes, and names the others."""
    plain_sight = _sight(policy, memory) if policy.renderer.sees else None
    if plain_sight is not None and not plain_sight.any():
        blind = f"{settings.name} ignores its images: a dark image and a light one give it the same hidden state"
        if policy.images.frozen:
            raise UsageError(f"{blind}; check its weights, model.processor and the release of transformers")
        log.warning("%s. Its vision tower is trained, which may change that", blind)
    if not settings.fast:
        return

    async def failure(capabilities: frozenset[Capability]) -> str | None:
        try:
            return _kernel_fault(policy, capabilities) or await _disagreement(policy, memory, capabilities, plain_sight)
        except Exception as error:  # An architecture may refuse an optimisation in any way.
            return f"it raised {first_line(error)}"

    def turn_off(name: Capability, reason: str) -> frozenset[Capability]:
        log.warning("%s is off for this model: %s", name, reason)
        return _consistent(wanted - {name} | (fallback if name == "tree_attention" else set()))

    memory = memory.model_copy(update={"kv_share": 0.0, "sample_tokens": 8192, "cache_tokens": 8192})
    wanted = _consistent(available(policy) - set(settings.without))
    fallback: set[Capability] = set() if {"episode_cache", "kv_reuse"} & set(settings.without) else {"episode_cache"}
    if reason := _unsupported_layers(policy, policy.context_limit(max_context)):
        wanted = turn_off("tree_attention", reason)
    if await failure(wanted):
        passed: frozenset[Capability] = frozenset()
        for name, group in _CHECKED_APART.items():
            if name in wanted and (reason := await failure(passed | (group & wanted))):
                wanted = turn_off(name, reason)
            passed |= group & wanted
    policy.enable(wanted)


def check_clips(policy: PolicyModel, clips: Sequence[Clip]) -> None:
    """Refuses a model that cannot take these kinds of clip, or whose fast path gives other results for them.

    Most runs have none, and should neither wait for this nor fail it, so `enable_checked` leaves them out.
    """
    policy.renderer.check_takes(clips)
    capabilities = policy.capabilities
    for clip in clips if capabilities else ():
        with processor_errors():
            trace = policy.renderer.demonstration([Message("user", Observation(clip, "Go on."))], "Yes.")
        with policy.on_device():
            fast = logprobs(policy, [Sample.of(trace)], len(trace.tokens), 1.0)
            try:
                policy.enable(capabilities & {"flash_tower"})
                gaps = (fast - logprobs(policy, [Sample.of(trace)], len(trace.tokens), 1.0)).abs()
            finally:
                policy.enable(capabilities)
        if parity_is_lost(gaps, policy.dtype):
            raise UsageError(
                f"with {clip.kind}, this model's log-probabilities on the fast path differ from the plain path's by "
                f"up to {gaps.max():.2g}; set model.fast=false"
            )


def _consistent(capabilities: frozenset[Capability]) -> frozenset[Capability]:
    """Leaves out those that build on one that is missing."""
    capabilities -= set() if "tree_attention" in capabilities else NEED_TREE_ATTENTION
    return capabilities - (set() if "decode_kernel" in capabilities else {"cuda_graphs"})


def _unsupported_layers(policy: PolicyModel, max_context: int) -> str | None:
    """Why tree attention cannot serve this model, for reasons that the check's short sequences would not show."""
    window = getattr(policy.config, "sliding_window", None)
    kinds = set(getattr(policy.config, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {min(others)} layers, so episodes share no prefixes but whole prompts"
    if "sliding_attention" in kinds and window and window < max_context and _slides_by_mask(policy):
        return f"only a mask makes its attention slide; set agent.max_context to {window} or less to keep it"
    return None


def _slides_by_mask(policy: PolicyModel) -> bool:
    """Whether the model runs without telling its attention of a window."""
    policy.enable({"tree_attention"})
    span = Span(lay_out(policy, Tokens((policy.renderer.end_id,))), 0, 1)
    metadata = policy.attention_metadata([span.queries(np.arange(1))], lambda _, keys, values: (keys, values))
    try:
        with torch.no_grad():
            policy(span_inputs(policy, [span], metadata), policy.indices([]), logits=False)
    except Exception:  # The check that follows meets the same error, and names it.
        return False
    return not any(metadata.windows)


def _kernel_fault(policy: PolicyModel, capabilities: frozenset[Capability]) -> str | None:
    for name, measure in _KERNEL_ERRORS.items():
        if name in capabilities:
            error = measure(Heads.of(policy.config), policy.dtype, policy.device)
            if not error <= _LARGEST_ERROR[policy.dtype]:
                return f"its kernel differs from the reference, with a relative error of {error:.2g}"
    return None


def _sight(policy: PolicyModel, memory: MemorySettings) -> torch.Tensor:
    """[width]: how a dark image and a light one differ in the hidden state after them."""
    states = []
    for image in _test_images():
        sample = Sample.of(policy.renderer.demonstration([Message("user", Observation(image))], ""))
        (micro,) = micro_batches(policy, [sample], memory.train_tokens)
        with torch.no_grad():
            states.append(micro.hidden(policy)[0].float())
    return states[1] - states[0]


def _same_effect(sight: torch.Tensor, plain_sight: torch.Tensor) -> bool:
    """Whether the images move the hidden state about as far in the plain path's direction.

    In bfloat16 rounding can be over half as large as a small image's effect, but it points in other directions.
    """
    along, whole = sight @ plain_sight, plain_sight @ plain_sight
    return bool((along - whole).abs() <= whole / 2)


def _test_images() -> list[np.ndarray]:
    dark, light = np.random.default_rng(0).integers(0, 64, (2, 64, 64, 3), dtype=np.uint8)
    return [dark, 255 - light]


async def _disagreement(
    policy: PolicyModel, memory: MemorySettings, capabilities: frozenset[Capability], plain_sight: torch.Tensor | None
) -> str | None:
    sights = _test_images() if policy.renderer.sees else ["A lake.", "A room."]
    sampling = Sampling(max_tokens=3, temperature=1.0)
    policy.enable(capabilities)
    if plain_sight is not None and not _same_effect(_sight(policy, memory), plain_sight):
        return f"it does not see images as the plain path does, with transformers {transformers.__version__}"
    engine = local_engine(policy, memory)

    async def converse(seed: int) -> TokenTrace:
        messages = [Message("user", Observation("Look.", sights[0], "Now what?" * seed))]
        first = await engine.generate(Request(messages, sampling, seed, continues=True, episode=seed))
        messages += [
            Message("assistant", Observation(first.text), first.trace),
            Message("user", Observation(sights[1])),
        ]
        trace = (await engine.generate(Request(messages, sampling, seed, episode=seed))).trace
        assert trace is not None
        return trace

    traces = await asyncio.gather(converse(1), converse(2))
    samples = [Sample.of(trace) for trace in traces]
    sampled = torch.tensor([logprob for trace in traces for logprob in trace.logprobs])
    packed = logprobs(policy, samples, memory.train_tokens, sampling.temperature)
    policy.enable(())
    plain = logprobs(policy, samples, memory.train_tokens, sampling.temperature)
    gaps = torch.cat([sampled - plain, packed - plain]).abs()
    return (
        f"log-probabilities differ from the plain path's by up to {gaps.max():.2g}"
        if parity_is_lost(gaps, policy.dtype)
        else None
    )
