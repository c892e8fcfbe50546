"""Messages to tokens, through the model's own chat template and processor."""

import json
import logging
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib.resources import files
from os.path import commonprefix
from typing import Any

import torch
from cachetools import LRUCache
from jinja2 import TemplateError
from PIL import Image
from transformers.video_utils import VideoMetadata

from worldloop.clips import Audio, Video
from worldloop.episode import (
    Call,
    Chat,
    Clip,
    ImageSpan,
    Media,
    Message,
    Observation,
    Tokens,
    TokenTrace,
    image_digest,
    kind_of,
)
from worldloop.errors import ContextFull, PromptError, RunError, UsageError, first_line
from worldloop.models.modalities import placeholder_ids
from worldloop.models.tool_templates import (
    RESULT_CLOSE,
    RESULT_OPEN,
    NativeForm,
    in_plain_form,
    native_form,
    writes_tool_use,
)
from worldloop.reasoning.tool_calls import (
    CALL_CLOSE,
    CALL_OPEN,
    Tools,
    as_action,
    images_after_results,
    read_calls,
    split_thought,
    to_json,
    tool_fields,
    tool_schemas,
    write_calls,
)
from worldloop.records.clip_files import resampled
from worldloop.text import any_of

log = logging.getLogger(__name__)


_SENTINEL = "worldloop sentinel reply"
_PREFILL = re.compile(r"<think>\s*(?:</think>\s*)?\Z")
_MEDIA_TOKEN = re.compile(r"(?:image|video|audio|vision|boi|eoi)\w*_token_(?:id|index)$")
_TAG = re.compile(r"<.+>|\[.+\]")
_CACHED_TOKENS = 500_000
CACHED_SIZES = 10_000
_TICKS = 1000  # a second. A processor takes a frame's time as its index in a video with a fixed rate.
_UTF8_BYTES = 4
_LEAD_CHARACTERS = 64

_QUESTION = Message("user", Observation("Go on."))
_EXCHANGE = (_QUESTION, Message("assistant", Observation(_SENTINEL)))


def template_text(name: str) -> str:
    return files(__package__).joinpath("templates", f"{name}.jinja").read_text(encoding="utf-8").rstrip("\n")


def _broken(markup: re.Pattern[str], text: str) -> str:
    return markup.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


def _crops(resizer: Any) -> bool:
    return any(getattr(resizer, name, False) for name in ("do_center_crop", "do_pad"))


class ChatRenderer:
    """Turns messages into tokens with a transformers processor, or with a tokenizer for a text-only model.

    `arguments` go to its chat template. The model `thinks` natively if that template knows the tag `<think>`.
    """

    def __init__(
        self, processor: Any, config: Any, eos_ids: Sequence[int] = (), arguments: Mapping[str, Any] | None = None
    ) -> None:
        self.processor, self._arguments = processor, dict(arguments or {})
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.sees = hasattr(processor, "image_processor")
        if not processor.chat_template:
            processor.chat_template = self.tokenizer.chat_template or template_text("plain")
        template = str(processor.chat_template)
        self.thinks = "<think>" in template
        for name in (name for name in self._arguments if not re.search(rf"\b{re.escape(name)}\b", template)):
            log.warning("the model's chat template does not read %s, so that setting has no effect", name)
        self.placeholder_ids = placeholder_ids(processor, config)
        self.image_id = self.placeholder_ids.get("image", -1)

        added = self.tokenizer.added_tokens_decoder.values()
        self._special = re.compile(any_of(token.content for token in added if token.special))
        # Tags such as Qwen's <tool_response> are tokens of their own, and yet not special.
        tags = [token.content for token in added if token.special or _TAG.fullmatch(token.content)]
        tags += [CALL_OPEN, CALL_CLOSE, RESULT_OPEN, RESULT_CLOSE]
        self._markup = re.compile(any_of(tags))
        tags += [tag for tag in ("</parameter>", "</function>") if tag in template]
        self._call_markup = re.compile(any_of(tags))
        self._escaped_markup = re.compile(any_of(_broken(self._call_markup, tag) for tag in tags))
        self._encoded: LRUCache[object, tuple[int, ...]] = LRUCache(_CACHED_TOKENS, len)
        self._image_lengths: LRUCache[Hashable, int] = LRUCache(CACHED_SIZES)
        self._resized: dict[tuple[int, int], tuple[int, int]] = {}
        self._has_system_role = self._accepts_system_role()

        opening = self._render([_QUESTION])
        self.prefill: str = match[0] if (match := _PREFILL.search(opening)) else ""
        before, _, closing = self._render(_EXCHANGE, add_generation_prompt=False).partition(_SENTINEL)
        gap = before.removeprefix(opening)
        self._reply_lead = gap if gap.isspace() else ""
        end = self._special.search(closing)
        self.end_id: int = self.tokenizer.convert_tokens_to_ids(end[0]) if end else self.tokenizer.eos_token_id
        self.stop_ids = frozenset({self.end_id, self.tokenizer.eos_token_id, *eos_ids} - {None})

        settings = {**vars(processor), **config.to_dict()}
        media = {value for key, value in settings.items() if _MEDIA_TOKEN.search(key) and isinstance(value, int)}
        self.media_ids = frozenset(media - self.stop_ids)

    @cached_property
    def native_tools(self) -> NativeForm | None:
        """The template's own form of tool calls, or None if it has none, so that the plain form is used."""
        stops = self.tokenizer.convert_ids_to_tokens(sorted(self.stop_ids))
        return native_form(self._render, self.tokenizer, self.prefill, list(filter(None, stops)))

    def encode(self, messages: Sequence[Message], tools: Tools = ()) -> Tokens:
        """The context for the next reply. A sampled reply keeps its own ids, and all that came before it."""
        for index in reversed(range(len(messages))):
            if trace := messages[index].trace:
                # Templates rewrite history (Qwen3's drops earlier reasoning), so extend the ids and never re-render.
                glue = self._encode(messages[index + 1 :], tools, after=messages[index])
                if trace.ids[-1] == (end := self._end_of(messages[index].calls)) and end in glue.ids[:3]:
                    glue = Tokens(glue.ids[glue.ids.index(end) + 1 :], glue.image_spans)
                return trace.tokens + glue
        return self._encode(messages, tools)

    def demonstration(
        self, messages: Sequence[Message], text: str, calls: Sequence[Call] = (), tools: Tools = ()
    ) -> TokenTrace:
        """The trace of a reply that was written, and not sampled."""
        ids = self.written_ids(text, calls, tools)
        return TokenTrace(self.encode(messages, tools), ids, (0.0,) * len(ids))

    def chat_traces(self, chat: Chat, tools: Tools, max_tokens: int) -> Iterator[TokenTrace]:
        """The trace of each reply of a chat, in the context that the template writes when it asks for that reply.

        A reply is truncated at `max_tokens`, and one that has no room at all raises `ContextFull`.
        """
        messages, images = chat.messages, [image for message in chat.messages for image in message.content.images]
        if images and not self.sees:
            raise PromptError("the chat has images, and this model reads only text")
        self._chat_text(messages, tools, False)  # If the template refuses any message, no reply is learned.
        spans = tuple(ImageSpan(image, image_digest(image), self.length_of(image)) for image in images)
        context, earlier = Tokens(()), tuple[int, ...]()
        for at in chat.replies:
            opening = self._chat_text(messages[:at], tools, True)
            count = sum(len(message.content.images) for message in messages[:at])
            unexpanded = self._ids_of(opening)
            # Processing images is slow, so a context that only adds text to the last one extends its ids.
            if count == len(context.image_spans) and unexpanded[: len(earlier)] == earlier:
                context += Tokens(unexpanded[len(earlier) :])
            else:
                context = Tokens(self._ids_of(opening, images[:count]), spans[:count])
            if len(context) >= max_tokens:
                raise ContextFull(f"the context has {len(context)} tokens, and the limit is {max_tokens}")
            earlier, ids = unexpanded, self._reply_ids(opening, messages[: at + 1], tools)[: max_tokens - len(context)]
            yield TokenTrace(context, ids, (0.0,) * len(ids))

    def _reply_ids(self, opening: str, messages: Sequence[Message], tools: Tools) -> tuple[int, ...]:
        """What the template writes after `opening` for the last message, up to its stop token.

        Where the template drops the reply's reasoning, or does not begin with `opening`, the reply is written as it is.
        """
        *earlier, reply = messages
        thought, answer = split_thought(reply.content.text)
        if thought and "</think>" in self.prefill:  # Thinking is turned off.
            thought, reply = "", replace(reply, content=Observation(answer.lstrip("\n")))
        whole, reasoning = self._chat_text([*earlier, reply], tools, False), re.sub("</?think>", "", thought).strip()
        if whole.startswith(opening) and self._escape_special_tokens(reasoning) in (rest := whole[len(opening) :]):
            # Some tokenizers put a space before a text's first word, so the reply is encoded after what leads to it.
            before, ids = (self._ids_of(opening[-_LEAD_CHARACTERS:] + text) for text in ("", rest))
            ids = ids[len(before) :] if ids[: len(before)] == before else self._ids_of(rest)
            if end := next((count for count, one in enumerate(ids, start=1) if one in self.stop_ids), None):
                return ids[:end]
        text = reply.content.text
        if self.prefill and text.startswith(self.prefill):
            text = "<think>" + text.removeprefix(self.prefill)
        return self.written_ids(text, reply.calls, tools)

    def _chat_text(self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool) -> str:
        """Nothing reads a chat's calls back, so they take the template's own form wherever it has one."""
        return self._render(*self._prepared(messages, tools, self._writes_tool_use), add_generation_prompt)

    @cached_property
    def _writes_tool_use(self) -> bool:
        return writes_tool_use(self._render)

    def written_ids(self, text: str, calls: Sequence[Call] = (), tools: Tools = ()) -> tuple[int, ...]:
        """The ids that the model would sample to write this reply."""
        if self.prefill and "</think>" not in self.prefill:
            text = text.removeprefix("<think>") if text.startswith("<think>") else "</think>" + text
        text = (
            self._with_calls(self._escape_special_tokens(text), calls, tools)
            if calls
            else self._escape_special_tokens(text)
        )
        return (*self._ids_of(self._reply_lead + text), self._end_of(calls))

    def call_opening(self, name: str | None, tools: Tools) -> tuple[int, ...]:
        """The ids that every call of a tool begins with: of the one that has this `name`, or else of any."""
        pair = [Call(name, "{}"), Call(name, '{"a": 1}')] if name else [Call("a", "{}"), Call("b", "{}")]
        common = commonprefix([self._with_calls("", [call], tools) for call in pair]).rstrip(" {")  # noqa: RUF071
        ending = "</think>" if self.prefill and "</think>" not in self.prefill else ""
        return tuple(self.tokenizer.encode(self._reply_lead + ending + common, add_special_tokens=False))

    def document(self, text: str, max_tokens: int) -> TokenTrace:
        """The trace of plain text, in which each token follows from those before it."""
        ids = tuple(self.tokenizer.encode(self._escape_special_tokens(text)))[:max_tokens]
        return TokenTrace(Tokens(ids[:1]), ids[1:], (0.0,) * len(ids[1:]))

    def decode(self, ids: Sequence[int]) -> str:
        return self._spelt(ids[:-1] if ids[-1] in self.stop_ids else ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. A character that takes several tokens goes to the last of them."""
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            # Some tokenizers drop the space before a first word, so the token before is decoded along with it.
            lead, text = (self._spelt(ids[max(start - 1, 0) : stop]) for stop in (start, end))
            if text.endswith("\ufffd") and end < min(start + _UTF8_BYTES, len(ids)):
                pieces.append("")
            else:
                pieces.append(text[len(lead) :] if text.startswith(lead) else self._spelt(ids[start:end]))
                start = end
        return pieces

    def read(self, ids: Sequence[int], tools: Tools) -> tuple[str, tuple[Call, ...]]:
        """A sampled reply's text and its calls."""
        if not tools:
            return self.decode(ids), ()
        thought, answer = split_thought(self.prefill + self.decode(ids))
        prose, calls = (self.native_tools.read if self.native_tools else read_calls)(answer, tools)
        return (thought + prose)[len(self.prefill) :], tuple(map(self._unescape_call, calls))

    def process_images(self, rows: Sequence[Sequence[Media]]) -> dict[str, Any]:
        """The processor's tensors for rows of images and clips, with a stand-in for each row's text."""
        kinds = [tuple(map(kind_of, row)) for row in rows]
        texts = {
            key: self._render([Message("user", Observation(*row))])
            for key, row in dict(zip(kinds, rows, strict=True)).items()
        }
        return _processed(self.processor, [texts[key] for key in kinds], rows)

    def resized(self, size: tuple[int, int]) -> tuple[int, int]:
        """The width and height that the processor scales an image of this size to."""
        if size not in self._resized:
            resizer = getattr(self.processor, "image_processor", None)
            tensors = self.process_images([[Image.new("RGB", size)]]) if resizer else {}
            if resizer and "image_grid_thw" in tensors:
                height, width = (tensors["image_grid_thw"][0, 1:] * resizer.patch_size).tolist()
            elif resizer and tensors["pixel_values"].shape[:-3].numel() == 1 and not _crops(resizer):
                height, width = tensors["pixel_values"].shape[-2:]
            else:
                raise UsageError(
                    "this model's processor does not scale an image to one size, so agent.coordinates cannot be "
                    "resized; use screen, or a grid such as [1000, 1000]"
                )
            self._resized[size] = width, height
        return self._resized[size]

    def placeholder(self, image: Image.Image) -> tuple[list[int], list[int]]:
        """The ids that the template writes for an image, and those that the processor makes of them."""
        text = self._render([Message("user", Observation(image))])
        short = self.tokenizer.encode(text, add_special_tokens=False)
        long = list(map(int, self.processor(text=[text], images=[[image]], add_special_tokens=False).input_ids[0]))
        for end in (0, -1):
            while short and short[end] == long[end] != self.image_id:
                del short[end], long[end]
        return short, long

    def _spelt(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _end_of(self, calls: Sequence[Call]) -> int:
        native = self.native_tools if calls else None
        return self.tokenizer.convert_tokens_to_ids(native.end) if native else self.end_id

    def _with_calls(self, text: str, calls: Sequence[Call], tools: Tools) -> str:
        native = self.native_tools if all(call.well_formed for call in calls) else None
        escaped = self._escape_calls(calls)
        written = native.write(escaped, tools) if native else write_calls(escaped)
        # Where arguments are JSON, its own escape hides a tag, and any parser restores it.
        in_json = self._escaped_markup.sub(lambda tag: f"\\u{ord(tag[0][0]):04x}{tag[0][2:]}", written)
        if in_json != written and all(call.well_formed for call in calls):
            _, read = (native.read if native else read_calls)(in_json, tools)
            if [call.well_formed and as_action(call) for call in read] == [as_action(call) for call in calls]:
                written = in_json
        return text + (native.gap if native else "\n") * bool(text) + written

    def _encode(self, messages: Sequence[Message], tools: Tools, after: Message | None = None) -> Tokens:
        """The whole conversation, or the part of it that follows the reply `after`."""
        self.check_takes(images := [media for message in messages for media in message.content.media])
        # The ids depend on the images' sizes, and not on their pixels.
        shape = [
            (m.role, m.calls, *(part if isinstance(part, str) else part.size for part in m.content.parts))
            for m in messages
        ]
        key = (after and tuple(call.name for call in after.calls), to_json(tools), *shape)
        if (ids := self._encoded.get(key)) is None:
            ids = self._ids_of(self._text(messages, tools, after), images)
            with suppress(ValueError):  # It is longer than the whole cache.
                self._encoded[key] = ids
        return Tokens(ids, tuple(ImageSpan(image, image_digest(image), self.length_of(image)) for image in images))

    def check_takes(self, media: Sequence[Media]) -> None:
        for kind in sorted(set(map(kind_of, media)) - self.placeholder_ids.keys()):
            takes = " and ".join(["text", *self.placeholder_ids]).replace("image", "images")
            if kind == "image":
                raise UsageError(
                    f"the environment shows images, and this model reads only {takes}; "
                    "choose a vision-language model, or the option view=text in the grid games"
                )
            example = "SmolVLM2 or Qwen2.5-VL" if kind == "video" else "Qwen2-Audio or Qwen2.5-Omni"
            raise UsageError(
                f"the environment has {kind}, and this model reads only {takes}; choose one like {example}"
            )

    def _ids_of(self, text: str, images: Sequence[Media] = ()) -> tuple[int, ...]:
        if images:
            arguments = _media_arguments(self.processor, [images])
            return tuple(map(int, self.processor(text=[text], add_special_tokens=False, **arguments).input_ids[0]))
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def _prepared(self, messages: Sequence[Message], tools: Tools, is_native: bool) -> tuple[Sequence[Message], Tools]:
        """The messages and tools to give the template, for its own form of tool use or for the plain one."""
        messages = [self._escape_tool_use(message) for message in messages]
        if is_native:
            return images_after_results(messages), json.loads(self._escape_special_tokens(to_json(tools)))
        return in_plain_form(messages, tools), ()

    def _text(self, messages: Sequence[Message], tools: Tools, after: Message | None) -> str:
        native = self.native_tools if tools else None
        messages, tools = self._prepared(messages, tools if native or not after else (), bool(native))
        if after is None:
            return self._render(messages, tools)
        if native and after.calls:
            return native.after(self._escape_calls(after.calls), messages, tools)
        return self._render([*_EXCHANGE, *messages]).partition(_SENTINEL)[2]

    def length_of(self, image: Media) -> int:
        if (length := self._image_lengths.get(image.size)) is None:
            ids = self.process_images([[image]])["input_ids"]
            length = self._image_lengths[image.size] = int((ids == self.placeholder_ids[kind_of(image)]).sum())
        if not length:
            raise PromptError(f"the model's chat template and processor make no tokens of this {kind_of(image)}")
        return length

    def _render(self, messages: Sequence[Message], tools: Tools = (), add_generation_prompt: bool = True) -> str:
        if messages[0].role == "system" and not self._has_system_role:
            system, first, *rest = messages
            messages = [Message("user", Observation(system.content.text + "\n\n", *first.content.parts)), *rest]
        conversation = [
            {"role": m.role, "content": m.content.text if m.role == "tool" else self._content(m.content), **fields}
            for m, fields in zip(messages, tool_fields(messages, json.loads), strict=True)
        ]
        return self.processor.apply_chat_template(
            conversation,
            tools=tool_schemas(tools) or None,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **self._arguments,
        )

    def _content(self, content: Observation) -> Any:
        if not self.placeholder_ids:
            return self._escape_special_tokens(content.text)
        parts: list[dict[str, str]] = []
        for part in content.parts or ("",):
            if not isinstance(part, str):
                parts.append({"type": kind_of(part)})
            elif parts and parts[-1]["type"] == "text":
                parts[-1]["text"] += "\n" + self._escape_special_tokens(part)
            else:
                parts.append({"type": "text", "text": self._escape_special_tokens(part)})
        return parts

    def _escape_special_tokens(self, text: str) -> str:
        """Text that spells a special token stays text: a zero-width space breaks it."""
        return _broken(self._special, text)

    def _escape_tool_use(self, message: Message) -> Message:
        """Neither a result nor an argument can close its own tags, or open others."""
        if message.role == "tool":
            parts = (_broken(self._markup, part) if isinstance(part, str) else part for part in message.content.parts)
            return replace(message, content=Observation(*parts))
        return replace(message, calls=self._escape_calls(message.calls))

    def _escape_calls(self, calls: Sequence[Call]) -> tuple[Call, ...]:
        # Written anew, since JSON's escapes could hide a tag.
        texts = [(c.name, to_json(json.loads(c.arguments)) if c.well_formed else c.arguments) for c in calls]
        return tuple(Call(*(_broken(self._call_markup, text) for text in call)) for call in texts)

    def _unescape_call(self, call: Call) -> Call:
        """A model writes a tag in an argument as it was shown it, and the tool must get the tag itself."""
        return replace(call, arguments=self._escaped_markup.sub(lambda tag: tag[0][0] + tag[0][2:], call.arguments))

    def _accepts_system_role(self) -> bool:
        self._has_system_role = True
        try:
            return _SENTINEL in self._render([Message("system", Observation(_SENTINEL)), _QUESTION])
        except TemplateError:
            return False


def _media_arguments(processor: Any, rows: Sequence[Sequence[Media]]) -> dict[str, Any]:
    """For a text in each row. A video's frames have been chosen already, and keep their times."""
    images = [[one for one in row if not isinstance(one, Clip)] for row in rows]
    arguments: dict[str, Any] = {"images": images} if any(images) else {}
    if any(videos := [[one for one in row if isinstance(one, Video)] for row in rows]):
        arguments["videos"] = [[list(video.frames) for video in row] for row in videos]
        arguments["video_metadata"] = [_metadata(video) for row in videos for video in row]
        arguments["do_sample_frames"] = False
    if sounds := [one for row in rows for one in row if isinstance(one, Audio)]:
        rate = arguments["sampling_rate"] = processor.feature_extractor.sampling_rate
        arguments["audio"] = [resampled(sound, rate) for sound in sounds]
        # Whisper's extractor would cut the rest off without a word.
        if (most := getattr(processor.feature_extractor, "n_samples", None)) and max(
            map(len, arguments["audio"])
        ) > most:
            raise PromptError(f"the model's processor takes at most {most / rate:g} seconds of audio at once")
    return arguments


def _processed(processor: Any, texts: Sequence[str], rows: Sequence[Sequence[Media]]) -> dict[str, Any]:
    """The processor's tensors for a text with its media in each row."""
    tensors = dict(processor(text=list(texts), padding=True, return_tensors="pt", **_media_arguments(processor, rows)))
    if "video_second_per_grid" in tensors:  # Qwen2.5-Omni's processor ignores the metadata, and assumes 2 a second.
        gaps = [one.duration / len(one.frames) for row in rows for one in row if isinstance(one, Video)]
        tensors["video_second_per_grid"] = torch.tensor(gaps) * processor.video_processor.temporal_patch_size
    return tensors


def _metadata(video: Video) -> VideoMetadata:
    ticks = [round(time * _TICKS) for time in video.times]
    total = max(round(video.duration * _TICKS), 1)
    return VideoMetadata(total_num_frames=total, fps=_TICKS, duration=video.duration, frames_indices=ticks)


@contextmanager
def processor_errors() -> Iterator[None]:
    """Turns whatever a model's own processor raises into a `PromptError`."""
    try:
        yield
    except (UsageError, RunError, ContextFull):
        raise
    except Exception as error:
        raise PromptError(f"the model's processor refused the prompt: {first_line(error)}") from error
