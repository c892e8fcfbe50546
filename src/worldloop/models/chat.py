"""Messages to tokens, through the model's own chat template and processor."""

import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import TemplateError
from PIL import Image

from worldloop.episode import Message, Observation, Picture, Tokens, Trace, image_digest
from worldloop.errors import UsageError
from worldloop.models.lru import LRU

_SENTINEL = "worldloop sentinel reply"
_PREFILL = re.compile(r"<think>\s*(?:</think>\s*)?\Z")
_MEDIA_TOKEN = re.compile(r"(?:image|video|audio|vision|boi|eoi)\w*_token_(?:id|index)$")
_CACHED_TOKENS = 500_000

_QUESTION = Message("user", Observation("Go on."))
_EXCHANGE = (_QUESTION, Message("assistant", Observation(_SENTINEL)))


def template_text(name: str) -> str:
    return files(__package__).joinpath("templates", f"{name}.jinja").read_text(encoding="utf-8").rstrip("\n")


class Chat:
    """`processor` is a transformers processor, or a tokenizer for a model that reads only text."""

    def __init__(self, processor: Any, config: Any, eos_ids: Sequence[int] = ()) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.sees = hasattr(processor, "image_processor")
        if not processor.chat_template:
            processor.chat_template = self.tokenizer.chat_template or template_text("plain")
        self.image_id: int = getattr(config, "image_token_id", -1) if self.sees else -1

        specials = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        self._encoded: LRU[tuple[int, ...]] = LRU(_CACHED_TOKENS, len)
        self._picture_lengths: dict[tuple[int, int], int] = {}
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

    def encode(self, messages: Sequence[Message]) -> Tokens:
        """The context for the next reply. A sampled reply keeps its own ids, and all that came before it."""
        for index in reversed(range(len(messages))):
            if trace := messages[index].trace:
                # Templates rewrite history (Qwen3's drops earlier reasoning), so extend the ids and never re-render.
                glue = self._encode(messages[index + 1 :], after_reply=True)
                if trace.ids[-1] == self.end_id and self.end_id in glue.ids[:3]:
                    glue = Tokens(glue.ids[glue.ids.index(self.end_id) + 1 :], glue.pictures)
                return trace.tokens + glue
        return self._encode(messages, after_reply=False)

    def demonstration(self, messages: Sequence[Message], text: str) -> Trace:
        """The trace of a reply that was written, and not sampled."""
        if self.prefill and "</think>" not in self.prefill:
            text = text.removeprefix("<think>") if text.startswith("<think>") else "</think>" + text
        ids = (*self.tokenizer.encode(self._reply_lead + self._inert(text), add_special_tokens=False), self.end_id)
        return Trace(self.encode(messages), ids, (0.0,) * len(ids))

    def decode(self, ids: Sequence[int]) -> str:
        kept = ids[:-1] if ids[-1] in self.stop_ids else ids
        return self.tokenizer.decode(kept, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def process_images(self, rows: Sequence[Sequence[Image.Image]]) -> dict[str, Any]:
        """The processor's tensors for rows of images, with a stand-in for each row's text."""
        texts = {len(row): "" for row in rows}
        for count in texts:
            texts[count] = self._render([Message("user", Observation(*[rows[0][0]] * count))])
        images = [list(row) for row in rows]
        text = [texts[len(row)] for row in rows]
        return dict(self.processor(text=text, images=images, padding=True, return_tensors="pt"))

    def _encode(self, messages: Sequence[Message], *, after_reply: bool) -> Tokens:
        images = [image for message in messages for image in message.content.images]
        if images and not self.sees:
            raise UsageError(
                "the environment shows images, and this model reads only text; "
                "choose a vision-language model, or the option view=text in the grid games"
            )
        # The ids depend on the images' sizes, and not on their pixels.
        shape = [
            (m.role, *(part if isinstance(part, str) else part.size for part in m.content.parts)) for m in messages
        ]
        key = (after_reply, *shape)
        if (ids := self._encoded.get(key)) is None:
            text = self._render([*_EXCHANGE, *messages] if after_reply else messages)
            text = text.partition(_SENTINEL)[2] if after_reply else text
            if images:
                ids = tuple(
                    map(int, self.processor(text=[text], images=[images], add_special_tokens=False).input_ids[0])
                )
            else:
                ids = tuple(self.tokenizer.encode(text, add_special_tokens=False))
            self._encoded.put(key, ids)
        return Tokens(ids, tuple(Picture(image, image_digest(image), self._length_of(image)) for image in images))

    def _length_of(self, image: Image.Image) -> int:
        if image.size not in self._picture_lengths:
            self._picture_lengths[image.size] = int(
                (self.process_images([[image]])["input_ids"] == self.image_id).sum()
            )
        return self._picture_lengths[image.size]

    def _render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        if messages[0].role == "system" and not self._has_system_role:
            system, first, *rest = messages
            messages = [Message("user", Observation(system.content.text + "\n\n", *first.content.parts)), *rest]
        conversation = [{"role": message.role, "content": self._content(message.content)} for message in messages]
        return self.processor.apply_chat_template(
            conversation, tokenize=False, add_generation_prompt=add_generation_prompt
        )

    def _content(self, content: Observation) -> Any:
        if not self.sees:
            return self._inert(content.text)
        parts: list[dict[str, str]] = []
        for part in content.parts or ("",):
            if not isinstance(part, str):
                parts.append({"type": "image"})
            elif parts and parts[-1]["type"] == "text":
                parts[-1]["text"] += "\n" + self._inert(part)
            else:
                parts.append({"type": "text", "text": self._inert(part)})
        return parts

    def _inert(self, text: str) -> str:
        """Text that spells a special token stays text: a zero-width space breaks it."""
        return self._special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _accepts_system_role(self) -> bool:
        self._has_system_role = True
        try:
            return _SENTINEL in self._render([Message("system", Observation(_SENTINEL)), _QUESTION])
        except TemplateError:
            return False
