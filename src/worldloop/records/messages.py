"""A chat's message and its tool calls, as OpenAI's API or ShareGPT writes them."""

from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from worldloop.records.skips import Unusable
from worldloop.records.values import find, unpacked

_ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "function": "tool", "observation": "tool"}


class LogModel(BaseModel):
    """A part of a log, with only the fields that are read. An id may be a number or a string."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


class LoggedCall(LogModel):
    id: str | None = Field(None, validation_alias=AliasChoices("call_id", "id"))
    name: str
    arguments: Any = Field(None, validation_alias=AliasChoices("arguments", "input", "args"))


class LoggedMessage(LogModel):
    role: str = Field(validation_alias=AliasChoices("role", "from"))
    content: Any = Field(None, validation_alias=AliasChoices("content", "value"))
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None

    @property
    def speaker(self) -> str:
        """Its role, by OpenAI's name for it if there is one."""
        return _ROLES.get(role := self.role.strip().lower(), role)

    def calls(self) -> list[LoggedCall]:
        listed = self.tool_calls or ([self.function_call] if self.function_call else [])
        return [LoggedCall.model_validate({**call, **_function(call)}) for call in listed]


def _function(call: dict[str, Any]) -> dict[str, Any]:
    function = find(call, "function", "custom")
    return function if isinstance(function, dict) else {}


def sharegpt_calls(value: str) -> list[LoggedCall]:
    """Returns the calls in the value of a `function_call` message, which is JSON for one call or for a list of them."""
    calls = unpacked(value)
    if isinstance(calls, str):
        raise Unusable("not valid JSON", "the value of a function_call")
    return [LoggedCall.model_validate(call) for call in (calls if isinstance(calls, list) else [calls])]
