"""A call of the model and its answer in no API's own form, and what the APIs' readers and writers share."""

import base64
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from worldloop.envs.qa.images import MAX_PIXELS, open_image
from worldloop.episode import Call, Message, Observation
from worldloop.models.base import ANY_TOOL
from worldloop.reasoning.tool_calls import Json, Tools
from worldloop.records.skips import Unusable

MAX_CHOICES = 16
MAX_STOPS = 16

_KINDS: Mapping[type, str] = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "an object",
    list: "an array",
}


class Refusal(Exception):
    """A request that gets an error, which each API writes in its own form."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


@dataclass(frozen=True)
class Fields:
    """A JSON object of a request, at `path`. A null counts as absent, and a wrong type is refused by name."""

    data: Json
    path: str = ""

    def get(self, name: str, *kinds: type, default: Any = None) -> Any:
        if (value := self.data.get(name)) is None:
            return default
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            raise self.refusal(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}")
        return value

    def need(self, name: str, *kinds: type) -> Any:
        if (value := self.get(name, *kinds)) is None:
            raise self.refusal(name, "is missing")
        return value

    def number(self, name: str, low: float, high: float) -> Any:
        """With whole-number bounds, it must be a whole number."""
        if (value := self.get(name, type(low))) is not None and not low <= value <= high:
            raise self.refusal(name, f"must be from {low} to {high}")
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.get(name, dict, default={}), f"{self.path}{name}.")

    def items(self, name: str) -> list["Fields"]:
        values = self.get(name, list, default=[])
        if not all(isinstance(value, dict) for value in values):
            raise self.refusal(name, "must hold objects")
        return [Fields(value, f"{self.path}{name}[{index}].") for index, value in enumerate(values)]

    def content(self, name: str, read_part: Callable[["Fields"], Any]) -> Observation:
        """A message's content, which is a string or a list of parts."""
        given = self.get(name, str, list, default="")
        return Observation(*([given] if isinstance(given, str) else map(read_part, self.items(name))))

    def choice(self, name: str, *allowed: Any, default: Any = None) -> Any:
        value = default if self.data.get(name) is None else self.data[name]
        if value not in allowed:
            options = " or ".join(json.dumps(one) for one in allowed if one is not None)
            raise self.refusal(name, f"is not supported as {json.dumps(value):.60}; it can be {options}")
        return value

    def only(self, known: Collection[str], defaults: Mapping[str, Any]) -> None:
        """Refuses a field that is not `known`, unless it has its value in `defaults`, which asks for nothing."""
        for name, value in self.data.items():
            if name not in known and value is not None and value != defaults.get(name):
                raise self.refusal(name[:60], "is not supported by this endpoint")

    def refusal(self, name: str, problem: str) -> Refusal:
        return Refusal(f"{self.path}{name} {problem}.", param=self.path + name)


@dataclass(frozen=True)
class Sent:
    """A message as a program sent it. `ids` are those of its tool calls, or that of the call which it answers."""

    message: Message
    ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class ApiCall:
    """What a program asks of the model. A setting that it left out is None."""

    conversation: Sequence[Sent]
    model: str
    stream: bool
    tools: Tools = ()
    required_tool: str | None = None
    parallel_calls: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    choices: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Answer:
    """One reply, as the program gets it. `calls` are by their ids, and `stop` is the stop string that ended it.

    It may have been `cut` at a limit on tokens, which the program `knows_limit` of unless a recipe has imposed it.
    """

    text: str
    calls: Mapping[str, Call] = field(default_factory=dict)
    thought: str = ""
    cut: bool = False
    stop: str | None = None
    prompt_tokens: int = 0
    reply_tokens: int = 0
    knows_limit: bool = True


class Reader:
    """Reads the parts that all APIs have. `images` keeps the decoded ones, since each call sends them all again."""

    def __init__(self, images: Any) -> None:
        self._images, self._pixels = images, 0

    def image(self, fields: Fields, name: str, *, bare: bool = False) -> Image.Image:
        """The image in a data URL, or in `bare` Base64."""
        head, _, data = ("data:;base64", "", fields.need(name, str)) if bare else fields.need(name, str).partition(",")
        if not (head.startswith("data:") and head.endswith(";base64")):
            raise fields.refusal(name, "must be a data URL in Base64, since no address is ever fetched")
        if (image := self._images.get(key := hashlib.sha256(data.encode()).digest())) is None:
            try:
                image = self._images[key] = Observation(open_image(base64.b64decode(data))).images[0]
            except (Unusable, ValueError) as error:
                raise fields.refusal(name, f"holds {getattr(error, 'reason', 'damaged Base64')}") from None
        self._pixels += image.width * image.height
        if self._pixels > MAX_PIXELS:
            raise Refusal(f"The request's images have more than {MAX_PIXELS:,} pixels together.", 413)
        return image


def tool_of(fields: Fields, schema: str) -> Json:
    """A tool as a model is shown it. `schema` is the API's name for its parameters."""
    parameters = fields.get(schema, dict, default={"type": "object", "properties": {}})
    if not isinstance(parameters.get("properties", {}), dict):
        raise fields.inner(schema).refusal("properties", "must be an object")
    description = fields.get("description", str, default="")
    return {"name": fields.need("name", str), "description": description, "parameters": parameters}


def offered(body: Fields, tools: Tools, choice: str, name: str | None) -> dict[str, Any]:
    """The tools' fields of an `ApiCall`. `choice` is auto, none or required, unless one tool is asked for by `name`."""
    required = name or (ANY_TOOL if choice == "required" else None)
    if required and not any(required in (ANY_TOOL, tool["name"]) for tool in tools):
        raise body.refusal("tool_choice", "asks for a tool that is not in tools")
    return {"tools": () if choice == "none" else tuple(tools), "required_tool": required}


def stops_of(body: Fields, name: str) -> tuple[str, ...]:
    stops = [found] if isinstance(found := body.get(name, str, list, default=[]), str) else found
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= 1000 for stop in stops):
        raise body.refusal(name, f"must be at most {MAX_STOPS} strings of at most 1000 characters")
    return tuple(filter(None, stops))


class Api(ABC):
    """One request in an API's form: it reads the request, and writes the answers whole or as server-sent events.

    `stored` has the earlier responses that a request may name, each as its whole conversation.
    """

    def __init__(self, body: Fields, reader: Reader, stored: Any, identity: str) -> None:
        self.body, self.reader, self.stored, self.identity = body, reader, stored, identity
        self.call = self.read()

    @abstractmethod
    def read(self) -> ApiCall: ...

    @abstractmethod
    def write(self, answers: Sequence[Answer]) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[str]:
        """The events before any text."""

    @abstractmethod
    def text(self, piece: str, is_first: bool) -> Iterator[str]:
        """The events for more of the first answer's text."""

    @abstractmethod
    def closing(self, answers: Sequence[Answer]) -> Iterator[str]:
        """The events for all but the first answer's text."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> str:
        """The event that ends a stream which has failed."""

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def event(data: Json) -> str:
    """A server-sent event, which is named by its `type` if it has one."""
    return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"
