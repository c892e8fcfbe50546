"""A model behind an OpenAI-compatible endpoint, with a cache of its replies and a budget of tokens."""

import asyncio
import hashlib
import json
import logging
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from worldloop.episode import Reply, derive_seed
from worldloop.errors import BudgetSpent, ModelError
from worldloop.models.api.cache import ResponseCache, Usage
from worldloop.models.api.openai_format import read_choice, request_body
from worldloop.models.base import Request
from worldloop.reasoning.tool_calls import Json, Tools
from worldloop.recipes.sources import ModelSource

if TYPE_CHECKING:
    from worldloop.models.api.client import ApiClient

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 4


class ApiModel:
    """A `Model` whose replies have no trace, so that it can be asked but not trained."""

    def __init__(self, source: ModelSource, client: "ApiClient", cache: ResponseCache) -> None:
        self._source, self._client, self._cache = source, client, cache
        self._slots = asyncio.Semaphore(source.concurrency)
        self._askers: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._in_flight: set[asyncio.Task[Reply]] = set()
        self._has_estimated = False

    @property
    def usage(self) -> Usage:
        """The model's requests and tokens so far, including those of its folder's earlier jobs."""
        return self._cache.usage().get(self._source.name, Usage())

    async def generate(self, request: Request) -> Reply:
        """Stop strings are applied here, since a server leaves them out and does not say which one it met."""
        reply = await self._reply(request)
        ends = [reply.text.index(stop) + len(stop) for stop in request.sampling.stop if stop in reply.text]
        return replace(reply, text=reply.text[: min(ends)], cut=False) if ends else reply

    async def _reply(self, request: Request) -> Reply:
        source, body = self._source, request_body(request)
        key = hashlib.sha256(json.dumps([source.name, body, source.extra_body], sort_keys=True).encode()).hexdigest()
        async with self._askers.setdefault(key, asyncio.Lock()):  # equal requests wait for the first one's reply
            if choice := self._cache.recall(source.name, key):
                return read_choice(choice, request.tools)
            try:
                async with self._slots:
                    self._in_flight.add(flight := asyncio.create_task(self._fetch(key, body, request)))
                    flight.add_done_callback(self._landed)
                    # A reply that is being paid for outlives its asker, to be kept for the next run.
                    return await asyncio.shield(flight)
            except BudgetSpent:
                await self.settle()
                raise

    async def settle(self) -> None:
        """Waits until the replies in flight have been kept."""
        if self._in_flight:
            await asyncio.wait(self._in_flight)

    async def aclose(self) -> None:
        for flight in self._in_flight:
            flight.cancel()
        await self.settle()
        await self._client.close()
        if (usage := self.usage) != Usage():
            counts = (usage.requests, usage.cache_hits, usage.prompt_tokens, usage.completion_tokens)
            log.info("%s: %d requests, %d cache hits, %d prompt and %d completion tokens", self._source.name, *counts)

    async def _fetch(self, key: str, body: Json, request: Request) -> Reply:
        source, tools, tries = self._source, request.tools, 0
        while tries <= source.retries:
            self._check_budget()
            response, retried = await self._client.complete(body, source.retries - tries)
            tries += 1 + retried
            cost = self._cost(body, response)
            if choice := _usable_choice(response, tools):
                reply = read_choice(choice, tools)
                kept = request.is_valid is None or request.is_valid(reply)
                self._cache.record(source.name, cost, key if kept else None, choice)
                return reply
            self._cache.record(source.name, cost)
            body = body | {"seed": derive_seed(body["seed"])}  # the same seed would draw the same empty reply
        said = f" ({str(response['error'])[:300]})" if response.get("error") else ""
        raise ModelError(f"{source.name} at {source.base_url}: the reply was still empty at try {tries}{said}")

    def _landed(self, flight: asyncio.Task[Reply]) -> None:
        self._in_flight.discard(flight)
        if not flight.cancelled():
            flight.exception()  # or asyncio would print the failure of one whose asker has left

    def _check_budget(self) -> None:
        if (budget := self._source.token_budget) is None or (spent := self.usage.tokens) < budget:
            return
        fix = "run the same command with a higher token_budget, and it goes on from the replies that are kept"
        if self._cache.path is None:
            fix = "raise token_budget, and give --out a folder so that replies are kept for the next run"
        raise BudgetSpent(f"{self._source.name} has spent {spent} tokens, and its budget is {budget}; {fix}")

    def _cost(self, body: Json, response: Json) -> Usage:
        match response:
            case {"usage": {"prompt_tokens": int(prompt), "completion_tokens": int(completion)}}:
                return Usage(1, 0, prompt, completion)
            case {"choices": [choice, *_]}:
                if not self._has_estimated:
                    log.warning("%s gives no token counts; they are estimated from the text", self._source.name)
                self._has_estimated = True
                return Usage(1, 0, _estimate([body["messages"], body.get("tools")]), _estimate(choice))
        return Usage(requests=1)


@asynccontextmanager
async def open_api_model(source: ModelSource, folder: Path | None) -> AsyncIterator[ApiModel]:
    from worldloop.models.api.client import ApiClient  # the SDK is slow to import

    with closing(ResponseCache(folder)) as cache:
        async with aclosing(ApiModel(source, ApiClient(source), cache)) as model:
            try:
                yield model
            except BudgetSpent:  # perhaps another model's
                await model.settle()
                raise


def _usable_choice(response: Json, tools: Tools) -> Json | None:
    """A reply that was cut before its first word is not empty: it would only be cut again."""
    try:
        reply = read_choice(choice := response["choices"][0], tools)
    except (LookupError, TypeError, AttributeError):
        return None
    return choice if reply.text.strip() or reply.calls or reply.cut else None


def _estimate(value: object) -> int:
    text = re.sub(r"data:image/png;base64,[\w+/=]*", "", json.dumps(value, ensure_ascii=False))
    return len(text) // _CHARACTERS_PER_TOKEN
