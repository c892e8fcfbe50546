"""A client of vLLM, which samples token ids with log-probabilities, scores given ones, and loads each new policy."""

import asyncio
import gc
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image

from worldloop.concurrency import all_of
from worldloop.episode import Clip, ImageSpan, Message, Observation, Reply, Tokens
from worldloop.errors import ModelError, RunError, UsageError
from worldloop.inference.engine import PolicyVersion, SequenceState
from worldloop.models.api.client import ApiClient, ApiError
from worldloop.models.api.openai_format import data_url
from worldloop.models.base import Request, Sampling
from worldloop.models.loading import LARGEST_FILE
from worldloop.models.logprobs import Sample, logprobs, parity_is_lost
from worldloop.models.policy_model import PolicyModel
from worldloop.models.renderer import ChatRenderer
from worldloop.reasoning.tool_calls import Json
from worldloop.recipes.cluster import VLLM_KEY, ClusterSettings
from worldloop.recipes.schema import Recipe
from worldloop.recipes.sources import ModelSource
from worldloop.runs.files import atomically, remove

_GENERATE = "/inference/v1/generate"
_SPELT_TOKENS = 1000
_RETRIES = 3
_MOST_BIASES = 1024  # vLLM's limit
_NOT_FINITE = -9999.0
_CACHED_BYTES = 64 * 2**20
_DEV_MODE = "VLLM_SERVER_DEV_MODE=1"
_LORA = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
_PROBE = Sampling(max_tokens=16, temperature=0.5)  # far enough from 1 to show where the temperature is left out
_PROBE_NOISE = 0.01
_CLOSE_SECONDS = 10.0


class VllmEngine:
    """Samples from the servers of `cluster.vllm`. It uses only `policy`'s renderer, so no weights need be loaded."""

    def __init__(self, cluster: ClusterSettings, policy: PolicyModel) -> None:
        self.policy, self.computed_tokens, self._version = policy, 0, PolicyVersion()
        self.clients = {
            url: ApiClient(ModelSource(name="vLLM", base_url=url, api_key_env=VLLM_KEY, timeout=cluster.timeout))
            for url in cluster.vllm
        }
        self._colocated = list(self.clients.values()) if cluster.start_vllm else []
        # Images' tokens have the lowest ids, and so are the last that the limit would leave out.
        self._bias = {str(token): -100.0 for token in policy.banned_ids[:_MOST_BIASES]}
        self._prompts = _Prompts(policy.renderer)

    async def load_weights(self, version: PolicyVersion) -> None:
        """Selects a version that `VllmWeightSync` has put on every server."""
        self._version = version

    async def sleep(self) -> None:
        """A server on the learner's GPU moves its weights to CPU RAM, and frees its KV cache. Others stay awake."""
        for client in self._colocated:
            await client.call("/sleep?level=1", {})

    async def wake(self) -> None:
        for client in self._colocated:
            if (await client.call("/is_sleeping"))["is_sleeping"]:
                gc.collect()
                torch.cuda.empty_cache()  # The server needs the memory that the update has freed.
                try:
                    await client.call("/wake_up", {})
                except ApiError as error:
                    fix = "lower its --gpu-memory-utilization in cluster.vllm_arguments, and run the same command"
                    raise RunError(f"{error}\nIf vLLM found too little memory to wake up in, {fix}") from None

    async def generate(self, request: Request) -> Reply:
        """Samples a reply. An episode stays with one server, which has cached its prefix."""
        url, client = list(self.clients.items())[request.episode % len(self.clients)]
        sequence = SequenceState.asked_by(request, self.policy)
        response = await client.call(_GENERATE, self._body(sequence), _RETRIES)
        try:
            choice, context = response["choices"][0], tuple(response["prompt_token_ids"])
            if choice["finish_reason"] not in ("stop", "length"):
                raise ModelError(f"vLLM at {url} gave up on a reply: {str(choice['finish_reason'])[:80]}")
            sequence.ids = list(map(int, choice["token_ids"]))
            sequence.logprobs = [float(entry["logprob"]) for entry in choice["logprobs"]["content"]]
        except (LookupError, TypeError, ValueError):
            raise ModelError(f"{url} gave no token ids and log-probabilities; is it vLLM 0.35 or later?") from None
        if context != sequence.context.ids:
            raise RunError(
                f"vLLM at {url} made other tokens of a context than the learner does ({len(context)} against "
                f"{len(sequence.context)}); serve the same model, with model.processor as --mm-processor-kwargs"
            )
        if not sequence.ids or len(sequence.ids) != len(sequence.logprobs) or min(sequence.logprobs) <= _NOT_FINITE:
            raise ModelError(f"vLLM at {url} gave a reply whose log-probabilities are missing or not finite")
        return sequence.as_reply(self.policy.renderer, request.tools, self._version.step)

    async def aclose(self) -> None:
        await asyncio.gather(*(client.close() for client in self.clients.values()))

    def _body(self, sequence: SequenceState) -> Json:
        return {
            "model": self._version.served_as,
            **self._prompts.fields(sequence.context),
            "sampling_params": {
                "max_tokens": sequence.max_tokens,
                "temperature": sequence.sampling.temperature,
                "seed": sequence.seed,
                "logprobs": 0,
                "stop_token_ids": sorted(self.policy.renderer.stop_ids),
                "logit_bias": self._bias or None,
                "detokenize": bool(stop := list(sequence.sampling.stop)),
                **({"stop": stop, "skip_special_tokens": False} if stop else {}),
            },
        }


class VllmScorer:
    """Has a server give its log-probabilities of tokens that another model sampled. It applies no temperature."""

    def __init__(self, source: ModelSource, renderer: ChatRenderer) -> None:
        self._source = source.model_copy(update={"base_url": str(source.base_url).rstrip("/").removesuffix("/v1")})
        self._tokenizer, self._prompts = renderer.tokenizer, _Prompts(renderer)

    async def shares_vocabulary(self) -> bool:
        """Whether the server spells the added tokens, and an even sample of the others, as the tokenizer does."""
        count = len(self._tokenizer)
        ids = sorted({*range(0, count, max(count // _SPELT_TOKENS, 1)), *self._tokenizer.added_tokens_decoder})
        (spelt,) = await self._call("/detokenize", [{"tokens": ids}])
        return isinstance(spelt, dict) and spelt.get("prompt") == self._tokenizer.decode(ids)

    async def logprobs(self, samples: Sequence[Sample]) -> torch.Tensor:
        """[reply tokens]"""
        settings = {"sampling_params": {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}}
        responses = await self._call(_GENERATE, [self._prompts.fields(one.tokens) | settings for one in samples])
        values, url = list[float](), self._source.base_url
        for sample, response in zip(samples, responses, strict=True):
            try:
                if tuple(response["prompt_token_ids"]) != (ids := sample.tokens.ids):
                    raise UsageError(
                        f"vLLM at {url} makes other tokens of an image; serve it with the student's processor"
                    )
                values += [float(response["prompt_logprobs"][at][str(ids[at])]["logprob"]) for at in sample.targets]
            except (LookupError, TypeError, ValueError):
                raise UsageError(f"{url} gave no log-probabilities of a prompt; is it vLLM 0.35 or later?") from None
        return torch.tensor(values)

    async def _call(self, route: str, bodies: Sequence[Json]) -> list[Any]:
        client, slots = ApiClient(self._source), asyncio.Semaphore(self._source.concurrency)

        async def call(body: Json) -> Any:
            async with slots:
                return await client.call(route, {"model": self._source.name, **body}, self._source.retries)

        try:
            return await all_of([call(body) for body in bodies])
        except ModelError as error:
            raise UsageError(f"{error}\nA teacher in an rl stage needs a vLLM server with --enable-scale-out") from None
        finally:
            await client.close()


class _Prompts:
    """Writes tokens with their images as the fields of a request."""

    def __init__(self, renderer: ChatRenderer) -> None:
        self._renderer = renderer
        self._placeholders: dict[tuple[int, int], tuple[list[int], list[int]]] = {}
        self._urls: LRUCache[int, str] = LRUCache(_CACHED_BYTES, len)

    def fields(self, tokens: Tokens) -> Json:
        fields = {"token_ids": self._unexpanded(tokens), "return_token_ids": True}
        images = [{"type": "image_url", "url": self._url(span)} for span in tokens.image_spans]
        return fields | {"content_parts": images} if images else fields

    def _unexpanded(self, context: Tokens) -> list[int]:
        """The server's processor expands each image's placeholder itself."""
        renderer, ids, done = self._renderer, list(context.ids), 0
        for span in context.image_spans:
            if (size := _image(span).size) not in self._placeholders:
                self._placeholders[size] = renderer.placeholder(_image(span))
            short, long = self._placeholders[size]
            start = ids.index(renderer.image_id, done) - long.index(renderer.image_id)
            ids[start : start + len(long)], done = short, start + len(short)
        return ids

    def _url(self, span: ImageSpan) -> str:
        if (url := self._urls.get(span.digest)) is None:
            url = data_url(_image(span))
            with suppress(ValueError):  # It is larger than the whole cache.
                self._urls[span.digest] = url
        return url


def _image(span: ImageSpan) -> Image.Image:
    if isinstance(span.image, Clip):
        raise UsageError(f"worldloop sends vLLM no {span.image.kind}; only a local model can take it")
    return span.image


class VllmWeightSync:
    """Puts the learner's weights on vLLM's servers, which read them from the run's folder.

    Each version of an adapter has a name of its own. Whole weights replace those of the API model.
    """

    def __init__(self, recipe: Recipe, policy: PolicyModel, folder: Path) -> None:
        self._recipe, self._engine, self._folder = recipe, VllmEngine(recipe.cluster, policy), folder.resolve()
        self._job = f"worldloop-{secrets.token_hex(4)}"  # a killed job's adapters may still be loaded
        self._model = ""
        self._loaded: dict[object, str] = {}

    async def check(self, policy: PolicyModel) -> None:
        """Refuses servers whose settings would spoil the training, or that do not sample what the learner scores."""
        remove(self._folder)
        names = {await self._check_settings(url, client, policy) for url, client in self._engine.clients.items()}
        if len(names) > 1:
            raise UsageError(f"cluster.vllm has servers of {' and '.join(sorted(names))}; serve one model, by one name")
        self._model = names.pop()
        with _with_random_adapter(policy) if policy.adapter else nullcontext():
            await self._engine.load_weights(PolicyVersion(served_as=await self.publish(policy, "probe")))
            with policy.on_device():
                for number, url in enumerate(self._engine.clients):
                    await self._check_parity(url, number, policy)
        await self._engine.sleep()

    async def publish(self, policy: PolicyModel, version: object) -> str:
        """Returns the name under which every server has these weights."""
        if version not in self._loaded:
            name = f"{self._job}-{version}"
            await self._engine.wake()  # A sleeping server has no memory to load weights into.
            with atomically(self._folder / name) as partial:
                _write(policy, partial)
            await all_of([self._load(*server, name) for server in self._engine.clients.items()])
            self._loaded[version] = name
            # Requests that were submitted ahead still name their adapters.
            for old in list(self._loaded)[: -1 - (self._recipe.cluster.ahead if policy.adapter else 0)]:
                await self._drop(old)
        return self._loaded[version] if policy.adapter else self._model

    async def aclose(self) -> None:
        with suppress(UsageError, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                for version in () if self._recipe.cluster.start_vllm else list(self._loaded):
                    await self._drop(version)
        await self._engine.aclose()
        remove(self._folder)

    async def _load(self, url: str, client: ApiClient, name: str) -> None:
        path, lora = str(self._folder / name), self._recipe.model.lora
        try:
            if lora:
                await client.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
                return
            await client.call("/pause?mode=keep", {})
            try:
                await client.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
                if await client.call("/reset_prefix_cache?reset_running_requests=true", {}) == {"success": False}:
                    raise RunError(f"vLLM at {url} kept its prefix cache of the old weights; let only this run use it")
                await client.call("/reset_encoder_cache", {})
            finally:
                await asyncio.shield(client.call("/resume", {}))
        except ApiError as error:
            needs = f"{_LORA}, and --max-lora-rank {lora.rank} or more" if lora else _DEV_MODE
            raise UsageError(f"{error}\nIt needs {needs}, and must be able to read {self._folder}") from None

    async def _drop(self, version: object) -> None:
        name = self._loaded.pop(version)
        for client in self._engine.clients.values() if self._recipe.model.lora else ():
            with suppress(ApiError):  # a server that was restarted no longer has it
                await client.call("/v1/unload_lora_adapter", {"lora_name": name})
        remove(self._folder / name)

    async def _check_settings(self, url: str, client: ApiClient, policy: PolicyModel) -> str:
        """Returns the API model's name."""
        try:
            model = next(card for card in (await client.call("/v1/models"))["data"] if not card.get("parent"))
            name, room = str(model["id"]), int(model.get("max_model_len") or sys.maxsize)
        except ModelError as error:
            raise UsageError(f"{error}; start the server, or fix cluster.vllm") from None
        except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
            raise UsageError(f"{url} lists no model, so it is no vLLM server; fix cluster.vllm") from None
        faults = []
        if room < (needed := policy.context_limit(self._recipe.agent.max_context)):
            faults.append(f"--max-model-len {needed} (or set agent.max_context={room})")
        try:
            faults += self._wrong_settings(await client.call("/server_info?config_format=json"), policy)
        except (ApiError, LookupError, TypeError):  # Then only the check of parity can tell.
            faults += [] if policy.adapter else [_DEV_MODE]
        if faults:
            raise UsageError(f"start vLLM at {url} with {', and with '.join(faults)}")
        return name

    def _wrong_settings(self, info: Any, policy: PolicyModel) -> Iterator[str]:
        model, served = info["vllm_config"]["model_config"], info["vllm_config"]["lora_config"]
        if model["logprobs_mode"] != "processed_logprobs":
            yield "--logprobs-mode processed_logprobs"
        if model["generation_config"] != "vllm":
            yield "--generation-config vllm"
        if lora := self._recipe.model.lora:
            if not served or not info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]:
                yield _LORA
            elif served["max_lora_rank"] < lora.rank:
                yield f"--max-lora-rank {lora.rank} or more"
            elif policy.renderer.sees and not policy.images.frozen and not served["enable_tower_connector_lora"]:
                yield "--enable-tower-connector-lora"

    async def _check_parity(self, url: str, replica: int, policy: PolicyModel) -> None:
        pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
        messages = [Message("user", Observation("Tell a story.", *[pixels] * policy.renderer.sees))]
        requests = [Request(messages, _PROBE, seed, episode=replica) for seed in range(4)]
        try:
            replies = await all_of([self._engine.generate(request) for request in requests])
        except ApiError as error:
            if error.status in (403, 404):
                raise UsageError(f"start vLLM at {url} with --enable-scale-out ({error})") from None
            raise
        traces = [reply.trace for reply in replies if reply.trace]
        samples = [Sample.of(trace) for trace in traces]
        sampled = torch.tensor([logprob for trace in traces for logprob in trace.logprobs])

        def gaps_at(temperature: float) -> torch.Tensor:
            return (sampled - logprobs(policy, samples, self._recipe.memory.train_tokens, temperature)).abs()

        gaps, unscaled = gaps_at(_PROBE.temperature), gaps_at(1.0)
        if unscaled.mean() < gaps.mean() and not parity_is_lost(unscaled, torch.bfloat16):
            raise UsageError(f"start vLLM at {url} with --logprobs-mode processed_logprobs")
        if policy.adapter:  # Its effect may be less than what rounding is allowed, so no fixed limit would do.
            with policy.using({name: torch.zeros_like(weight) for name, weight in policy.snapshot().items()}):
                without = gaps_at(_PROBE.temperature)
            if without.square().mean() < gaps.square().mean() and not parity_is_lost(without, policy.dtype):
                raise UsageError(
                    f"vLLM at {url} samples as if it had no adapter; see that its log shows no LoRA weights that it "
                    "left out, and name only layers that it supports in model.lora.target_modules"
                )
        if parity_is_lost(gaps, policy.dtype):
            raise UsageError(
                f"the log-probabilities of vLLM at {url} are up to {gaps.max():.2g} from the learner's; serve "
                f"{self._recipe.model.name} with --dtype {str(policy.dtype).removeprefix('torch.')} and not "
                "quantised, and see that its log shows no weights that it left out"
            )


def _with_random_adapter(policy: PolicyModel) -> AbstractContextManager[None]:
    """A new adapter changes nothing, and so would pass on a server that leaves it out."""
    noise, weights = torch.Generator().manual_seed(0), policy.snapshot()
    return policy.using({name: w + _PROBE_NOISE * torch.randn(w.shape, generator=noise) for name, w in weights.items()})


def _write(policy: PolicyModel, folder: Path) -> None:
    if policy.adapter:
        policy.adapter.save_pretrained(folder, save_embedding_layers=False)
        return
    weights = policy.model.state_dict()
    # By their storage, so that tied weights stay tied.
    distinct = {w.data_ptr(): w for w in weights.values() if w.is_floating_point()}
    narrowed = {place: policy.on_cpu(weight, policy.dtype) for place, weight in distinct.items()}
    state = {name: narrowed.get(w.data_ptr(), w) for name, w in weights.items()}
    policy.model.save_pretrained(folder, state_dict=state, max_shard_size=LARGEST_FILE)
