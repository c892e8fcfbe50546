"""Answers the calls of one client: for `worldloop serve`, or for one episode, whose calls are limited and recorded."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

from cachetools import LRUCache

from worldloop.concurrency import all_of
from worldloop.endpoint.calls import Answer, ApiCall, Refusal
from worldloop.endpoint.history import Given, History, Matched
from worldloop.envs.qa.images import MAX_PIXELS
from worldloop.episode import Ending, Message, Observation, Reply, derive_seed
from worldloop.errors import ContextFull, PromptError, RunError, UsageError
from worldloop.models.base import Model, Request, Sampling
from worldloop.reasoning.tool_calls import Tools, write_calls

_KEPT_REPLIES = 1024
_MOST_REFUSALS = 10
_OPEN, _CLOSE = "<think>", "</think>"


@dataclass
class Pending:
    """A call that is being answered. `written` gives what the first reply has so far."""

    identity: str
    written: Callable[[], str] = str
    answers: asyncio.Task[list[Answer]] = field(init=False)


def _split(whole: str) -> tuple[str, str]:
    """The thought that a reply begins with, without its tags, and the rest."""
    if not whole.lstrip().startswith(_OPEN):
        return "", whole
    thought, _, rest = whole.lstrip().removeprefix(_OPEN).partition(_CLOSE)
    return thought.strip(), rest.lstrip()


def settled_text(written: str, call: ApiCall) -> str:
    """The start of an unfinished reply that its answer's text is sure to begin with."""
    text = "" if _OPEN.startswith(written.lstrip()) else _split(written)[1].rstrip("\ufffd")
    if call.tools:  # Every form of a call begins with one of these.
        text = "".join(itertools.takewhile(lambda character: character not in "<[{", text))
    ends = [text.index(stop) for stop in call.stop if stop in text]
    return text[: max(min([len(text) + 1 - max(map(len, call.stop), default=1), *ends]), 0)].rstrip()


def answer_of(reply: Reply, call: ApiCall, seed: int) -> Answer:
    """If a tool call is malformed, the program gets them all as text, as from other servers."""
    thought, text = _split(reply.whole)
    calls = reply.calls[: None if call.parallel_calls else 1]
    if not all(one.well_formed for one in calls):
        text, calls = "\n".join(filter(None, [text, write_calls(calls)])), ()
    end, stop = min(((text.index(stop), stop) for stop in call.stop if stop in text), default=(len(text), None))
    named = {f"call_{derive_seed(seed, index):08x}{derive_seed(index, seed):08x}": c for index, c in enumerate(calls)}
    counts = (len(reply.trace.context), len(reply.trace.ids)) if reply.trace else (0, 0)
    return Answer(text[:end], named, thought, reply.cut, stop, *counts)


class Session:
    """Answers calls with the settings that they ask for, or else those of `sampling`. Its memory is bounded."""

    def __init__(self, model: Model, sampling: Sampling) -> None:
        self.model, self.sampling = model, sampling
        self.images: LRUCache[bytes, Any] = LRUCache(MAX_PIXELS, lambda image: image.width * image.height)
        self.stored: MutableMapping[str, Any] = LRUCache(_KEPT_REPLIES)
        self._history, self._numbers = History(LRUCache(_KEPT_REPLIES)), itertools.count()

    def earlier(self, name: Hashable) -> Pending | None:
        """The call that a retry repeats, unless it failed."""
        return None

    def begin(self, call: ApiCall, name: Hashable, identity: str) -> Pending:
        pending, matched = Pending(identity), self._history.match(call.conversation, call.tools)
        numbers = list(itertools.islice(self._numbers, call.choices))
        pending.answers = asyncio.create_task(self._answers(call, matched, numbers, pending))
        return pending

    def abandon(self, pending: Pending) -> None:
        """The client no longer waits for the answer."""
        pending.answers.cancel()

    async def _answers(self, call: ApiCall, matched: Matched, numbers: list[int], pending: Pending) -> list[Answer]:
        def watch(written: Callable[[], str]) -> None:
            pending.written = written

        requests = [self._request(call, matched, number, index) for index, number in enumerate(numbers)]
        requests[0] = replace(requests[0], watch=watch)
        try:
            replies = await all_of([self.model.generate(request) for request in requests])
        except Exception as error:
            raise self._refusal(error) from error
        finally:
            pending.written = str
        answers = []
        for reply, request, number in zip(replies, requests, numbers, strict=True):
            knows_limit = call.max_tokens == request.sampling.max_tokens
            answers.append(answer := replace(answer_of(reply, call, request.seed), knows_limit=knows_limit))
            text = reply.text if answer.calls or not reply.calls else answer.text
            calls = tuple(answer.calls.values())
            message = Message("assistant", Observation(text), reply.trace, calls, reply.reasoning_content)
            self._keep(call, matched, reply, Given(answer, message, matched.messages, number))
        return answers

    def _request(self, call: ApiCall, matched: Matched, number: int, choice: int) -> Request:
        asked: dict[str, Any] = {"max_tokens": call.max_tokens, "temperature": call.temperature}
        asked |= {"top_p": call.top_p, "top_k": call.top_k if (call.top_k or 0) > 0 else None}
        asked |= {"top_p": 1.0, "top_k": 1} if call.top_p == 0 else {}
        sampling = replace(self.sampling, stop=call.stop, **{k: v for k, v in asked.items() if v is not None})
        seed = secrets.randbits(31) if call.seed is None else derive_seed(call.seed, choice)
        return Request(matched.messages, sampling, seed, True, 0, call.tools, required_tool=call.required_tool)

    def _keep(self, call: ApiCall, matched: Matched, reply: Reply, given: Given) -> None:
        self._history.add(matched, given)

    def _refusal(self, error: Exception) -> Refusal:
        if isinstance(error, ContextFull):
            return Refusal(f"The prompt is too long: {error}.", param="messages", code="context_length_exceeded")
        is_callers = isinstance(error, PromptError) or type(error) is UsageError
        return Refusal(str(error) or type(error).__name__, 400 if is_callers else 500)


@dataclass(frozen=True)
class Recorded:
    """One reply of an episode, with the tools and the conversation that it was given."""

    tools: Tools
    matched: Matched
    reply: Reply
    given: Given


class EpisodeSession(Session):
    """The calls of one episode. All are sampled by `sampling`, so that the learner's probabilities are the sampler's.

    `limit` says which limit the episode has reached. `failure` is an error that is not the program's. `stopped` is
    set when there is no use in letting the program go on.
    """

    def __init__(
        self,
        model: Model,
        sampling: Sampling,
        stream: int,
        max_calls: int,
        max_tokens: int,
        shown: Callable[[Message], Message] = lambda message: message,
    ) -> None:
        super().__init__(model, sampling)
        self.stored, self._history = {}, History({})
        self.recorded: list[Recorded] = []
        self.limit: Ending | None = None
        self.failure: Exception | None = None
        self.stopped = asyncio.Event()
        self._stream, self._calls_left, self._tokens_left, self._shown = stream, max_calls, max_tokens, shown
        self._named: dict[Hashable, Pending] = {}
        self._running: set[asyncio.Task[list[Answer]]] = set()
        self._refusals, self._waited, self._waiting_since = 0, 0.0, 0.0

    @property
    def seconds_waited(self) -> float:
        """For how long some call has been waiting for the model."""
        return self._waited + (time.monotonic() - self._waiting_since if self._running else 0.0)

    def earlier(self, name: Hashable) -> Pending | None:
        known = self._named.get(name)
        return None if known and known.answers.done() and known.answers.exception() else known

    def begin(self, call: ApiCall, name: Hashable, identity: str) -> Pending:
        if call.choices > self._calls_left or self._tokens_left <= 0:
            self._reach(Ending.TURN_LIMIT)
            spent = "tokens" if self._tokens_left <= 0 else "calls"
            raise Refusal(f"The episode has reached its limit on {spent}.", code="episode_limit")
        pending = self._named[name] = super().begin(call, name, identity)
        self._calls_left -= call.choices
        self._waited, self._waiting_since = self.seconds_waited, time.monotonic()
        self._running.add(pending.answers)
        pending.answers.add_done_callback(self._done)
        return pending

    def abandon(self, pending: Pending) -> None:
        """It goes on, since the client may have timed out, and try again."""

    async def aclose(self) -> None:
        """Drops the calls that are still being answered, which had no part in the outcome."""
        for task in (running := list(self._running)):
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    def _done(self, task: asyncio.Task[list[Answer]]) -> None:
        self._waited, self._waiting_since = self.seconds_waited, time.monotonic()
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would print the refusal of a call whose client has left

    def _reach(self, limit: Ending) -> None:
        self.limit, self._refusals = limit, self._refusals + 1
        if self._refusals >= _MOST_REFUSALS and limit is Ending.TURN_LIMIT:
            self.stopped.set()

    def _request(self, call: ApiCall, matched: Matched, number: int, choice: int) -> Request:
        most = min(self.sampling.max_tokens, call.max_tokens or self._tokens_left, max(self._tokens_left, 1))
        sampling = replace(self.sampling, max_tokens=most, stop=(*self.sampling.stop, *call.stop))
        messages, seed = tuple(map(self._shown, matched.messages)), derive_seed(self._stream, number)
        return Request(messages, sampling, seed, True, self._stream, call.tools, required_tool=call.required_tool)

    def _keep(self, call: ApiCall, matched: Matched, reply: Reply, given: Given) -> None:
        super()._keep(call, matched, reply, given)
        self.recorded.append(Recorded(call.tools, matched, reply, given))
        self._tokens_left -= given.answer.reply_tokens

    def _refusal(self, error: Exception) -> Refusal:
        refusal = super()._refusal(error)
        if isinstance(error, ContextFull):
            self._reach(Ending.CONTEXT_LIMIT)
        elif refusal.status >= 500:
            self.failure = self.failure if isinstance(self.failure, RunError) else error
            self.stopped.set()
        return refusal
