"""An endpoint in a thread, models for it that follow a script, and a way to roll out a program."""

import asyncio
import base64
import io
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import anthropic
import openai
from PIL import Image

from worldloop.endpoint.server import Endpoint
from worldloop.endpoint.session import EpisodeSession
from worldloop.envs.base import EnvSpec
from worldloop.envs.pool import EnvPool
from worldloop.envs.tasks import Task
from worldloop.episode import Reply
from worldloop.models.base import Sampling
from worldloop.objects import given
from worldloop.recipes.schema import AgentSettings
from worldloop.rollout.agent import Agent
from worldloop.rollout.play import play

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOL = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": TOOL}]


def user(content):
    return {"role": "user", "content": content}


def png(colour, size=32):
    Image.new("RGB", (size, size), colour).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


@dataclass
class Script:
    """A model that gives its replies in turn, and then the last for ever. It writes a character each `pause`."""

    replies: list
    pause: float = 0.0
    requests: list = field(default_factory=list)

    async def generate(self, request):
        self.requests.append(request)
        reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        reply, count = Reply(reply) if isinstance(reply, str) else reply, 0
        if request.watch:
            request.watch(lambda: reply.whole[:count])
        while self.pause and count < len(reply.whole):
            count += 1
            await asyncio.sleep(self.pause)
        return reply


@dataclass
class Served:
    url: str
    key: str
    session: EpisodeSession

    def openai(self, **settings):
        return openai.OpenAI(**{"base_url": f"{self.url}/v1", "api_key": self.key, **settings})

    def anthropic(self, **settings):
        return anthropic.Anthropic(**{"base_url": self.url, "api_key": self.key, **settings})


@contextmanager
def serving(model, max_calls=20, max_tokens=10_000):
    """One episode's session, for the clients that block."""
    found, ready, done = [], threading.Event(), threading.Event()

    async def serve():
        session = EpisodeSession(model, Sampling(8, 0.7), 0, max_calls, max_tokens)
        async with Endpoint.open() as endpoint:
            with endpoint.admit(session) as key:
                found.append(Served(f"http://127.0.0.1:{endpoint.port}", key, session))
                ready.set()
                await asyncio.to_thread(done.wait)
            await session.aclose()

    (thread := threading.Thread(target=asyncio.run, args=(serve(),))).start()
    try:
        assert ready.wait(30)
        yield found[0]
    finally:
        done.set()
        thread.join()


def write_tasks(folder, count=30):
    rows = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(count)]
    (path := folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def roll_out(model, scratch, program, seeds=(0,), agent=None, limits=None, **options):
    """An episode for each seed. `program` is an async function, or a command. Equal seeds make a group."""
    options |= {"command": program} if isinstance(program, list) else {"function": "object:program"}
    spec = EnvSpec("program", {"tasks": write_tasks(scratch, max(30, max(seeds) + 1)), **options}, **limits or {})
    settings = AgentSettings(**{"max_tokens": 8, "temperature": 0.7, **(agent or {})})

    async def run():
        tasks = [Task(spec, seed, seed, stream) for stream, seed in enumerate(seeds)]
        async with EnvPool() as pool:
            return await play(model, tasks, Agent.from_settings(settings), pool)

    with given({"object:program": program}):
        return asyncio.run(run())


async def say(client, messages, **settings):
    """Asks, and returns the conversation with the reply's text added."""
    reply = await client.chat.completions.create(model="m", messages=messages, **settings)
    return [*messages, {"role": "assistant", "content": reply.choices[0].message.content}]
