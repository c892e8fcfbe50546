"""A desktop's task with its checks, and the generated tasks for the editor, the file manager and the calculator."""

import random
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from worldloop.envs.sandbox import HOME
from worldloop.envs.screens.desktop.session import Element, Screen
from worldloop.envs.screens.inputs import read_events
from worldloop.envs.tools.tasks import ListedTask, StrictModel
from worldloop.reasoning.screen_actions import GuiCall
from worldloop.text import prompt

KINDS = ("append", "replace", "create", "calculate", "rename", "delete")

_WORDS = prompt("envs", "terminal_words").split()
_MAX_FILES = 100
_LARGEST_SCREEN = (3840, 3840)


class Target(StrictModel):
    """Names the first element that has this `tag`, and this name or text."""

    tag: str | None = None
    text: str | None = None

    def find(self, screen: Screen) -> Element | None:
        tagged = (one for one in screen.elements if self.tag in (None, one.tag))
        return next((one for one in tagged if self.text in (None, one.name.strip(), one.text.strip())), None)


class Click(StrictModel):
    """A step of a solution that clicks an element, wherever it is."""

    click: Target


class Check(StrictModel):
    """What must hold at the end: of a `file` in the home folder, or that an `element` is shown."""

    file: str | None = None
    equals: str | None = None
    contains: str = ""
    absent: bool = False
    element: Target | None = None

    @model_validator(mode="after")
    def _has_one_subject(self) -> Self:
        if (self.file is None) == (self.element is None):
            raise ValueError("a check needs a file or an element, and not both")
        if self.element and (self.equals is not None or self.contains):
            raise ValueError("equals and contains are for a file; give the element its text")
        return self

    def holds(self, files: Mapping[str, str], screen: Screen) -> bool:
        if self.element:
            return (self.element.find(screen) is None) == self.absent
        path = PurePosixPath((self.file or "").removeprefix("~/").removeprefix(f"{HOME}/"))
        if (text := files.get(str(path))) is None or self.absent:
            return text is None and self.absent
        return self.contains in text and (self.equals is None or self.equals.rstrip("\n") == text.rstrip("\n"))


class DesktopTask(ListedTask):
    """`files` are put in the home folder, and each command of `launch` opens a window."""

    files: Annotated[dict[str, str], Field(max_length=_MAX_FILES)] = {}  # noqa: RUF012
    launch: Annotated[Sequence[Annotated[Sequence[str], Field(min_length=1)]], Field(min_length=1)]
    checks: Sequence[Check] = ()
    infeasible: bool = False
    solution: Sequence[str | Click] | None = None
    category: str | None = None

    @field_validator("launch", mode="before")
    @classmethod
    def _in_words(cls, launch: object) -> object:
        if isinstance(launch, str) or (isinstance(launch, list) and any(isinstance(one, str) for one in launch)):
            raise ValueError('each command is a list of words, as in [["mousepad", "a.txt"]]')
        return launch

    @field_validator("files")
    @classmethod
    def _at_home(cls, files: dict[str, str]) -> dict[str, str]:
        for path in map(PurePosixPath, files):
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise ValueError(f"{path} must be a path inside the home folder, such as notes/a.txt")
        return files

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        if not (self.checks or self.infeasible):
            raise ValueError("it needs checks, or else infeasible: true")
        for step in (step for step in self.solution or () if isinstance(step, str)):
            read_events(step, _LARGEST_SCREEN)
        return self


def generated(seed: int) -> DesktopTask:
    """Every file that the request does not name must stay as it was."""
    generator = random.Random(seed)
    kind, (first, second, *others) = generator.choice(KINDS), (f"{word}.txt" for word in generator.sample(_WORDS, 5))
    files = {name: " ".join(generator.sample(_WORDS, 3)) + "\n" for name in (first, *others)}
    text, a, b = " ".join(generator.sample(_WORDS, 2)), generator.randint(12, 99), generator.randint(2, 99)
    sign, result = generator.choice([("+", a + b), ("*", a * b)])

    def hotkey(*keys: str) -> str:
        return GuiCall("hotkey", {"keys": list(keys)}).code

    def write(message: str) -> str:
        return GuiCall("write", {"message": message}).code

    editor, manager, save = ["mousepad", first], ["pcmanfm"], hotkey("ctrl", "s")
    icon, without = Click(click=Target(tag="icon", text=first)), {name: files[name] for name in others}
    buttons = [Click(click=Target(tag="toggle-button", text=key)) for key in f"{a}{sign}{b}="]
    plans: dict[str, tuple[list[str], Sequence[str | Click], dict[str, str]]] = {
        "append": (editor, [hotkey("ctrl", "end"), write(text), save], files | {first: files[first] + text}),
        "replace": (editor, [hotkey("ctrl", "a"), write(text), save], files | {first: text}),
        "create": (["mousepad"], [write(text), save, write(second), hotkey("enter")], files | {second: text}),
        "calculate": (["galculator"], buttons, files),
        "rename": (manager, [icon, hotkey("f2"), hotkey("ctrl", "a"), write(f"{second}\n")], without),
        "delete": (manager, [icon, hotkey("shift", "delete"), hotkey("enter")], without),
    }
    command, solution, after = plans[kind]
    after |= {second: files[first]} if kind == "rename" else {}
    checks = [Check(file=name, equals=content) for name, content in after.items()]
    checks += [Check(file=first, absent=True)] * (first not in after)
    checks += [Check(element=Target(tag="text", text=str(result)))] * (kind == "calculate")
    request = prompt("envs", f"desktop_{kind}", first=first, second=second, text=text, sum=f"{a} {sign} {b}")
    return DesktopTask(request=request, files=files, launch=[command], checks=checks, solution=solution, category=kind)
