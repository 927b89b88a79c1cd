"""Between text and token ids: chat templates, stop tokens, and the tokens that join one turn to the next."""

import contextlib
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from common.chat.images import copy_processor_files, load_processor, open_images, processor_template
from common.chat.messages import text_of
from common.episodes import Episode, Message, Prompt
from common.errors import UserError, brief, require
from common.flags import Flags
from common.models.loader import Source, load_beside

# Stands for a reply while the template is asked what follows one.
_REPLY = "PLAINRL0REPLY0MARK"


def _as_parts(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": text_of(message)}]


def _stop_clock(template: str, now: datetime) -> str:
    """Replace the template's calls for the current time with their results at `now`."""
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: json.dumps(now.strftime(call[2])), template)


def _fingerprint(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


@dataclass(kw_only=True)
class TokenizerFlags(Flags):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # hub id or folder
    chat_template: bool = True  # render prompts with the tokenizer's chat template, if it has one
    processor_options: str = ""  # JSON options for an image-text model's processor
    trust_remote_code: bool = False  # run Python code that comes with a model


class Tokenizer:
    def __init__(
        self,
        source: Source,
        *,
        chat_template: bool = True,
        stop: Sequence[str] = (),
        processor_options: str = "",
        now: datetime | None = None,
    ) -> None:
        """`now` is the time that templates see. It stands still, so that a prompt is the same after a resume."""
        self.source, self.stop, self._processor_options = source, stop, processor_options
        self.reads_images = source.kind == "image-text"
        require(not processor_options or self.processor, "--processor-options needs an image-text model.")
        self.inner = load_beside(source, AutoTokenizer)
        require(len(self.inner) > len(self.inner.all_special_ids), f"{source.name} has no tokenizer files.")

        # Never sampled: with no image behind one, the model would fail.
        placeholders = [getattr(source.config, f"{name}_token_id", None) for name in ("image", "video", "audio")]
        self.placeholder_ids: list[int] = [i for i in placeholders if self.reads_images and i is not None]

        self._processor_template = processor_template(source) if self.reads_images else None
        self.templated = chat_template and bool(self._processor_template or self.inner.chat_template)
        if self.templated:
            template = self._processor_template or self.inner.get_chat_template()
            self._template = _stop_clock(template, now or datetime.now())

        self.stop_ids = self._declared_stop_ids()
        self.stop_ids += self._undeclared_end_of_turn()

    @classmethod
    def from_flags(cls, args: TokenizerFlags, now: datetime, stop: Sequence[str] = ()) -> Self:
        source = Source(args.model, args.trust_remote_code)
        return cls(
            source, chat_template=args.chat_template, stop=stop, processor_options=args.processor_options, now=now
        )

    @cached_property
    def processor(self) -> Any:
        """None for a model that reads only text."""
        return load_processor(self.source, self._processor_options) if self.reads_images else None

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder)
        if self.reads_images:
            copy_processor_files(self.source, folder)
        if self._processor_options:
            self.processor.save_pretrained(folder)
        elif self._processor_template:
            (folder / "chat_template.jinja").write_text(self._processor_template, encoding="utf-8")

    def _declared_stop_ids(self) -> list[int]:
        """The tokenizer, the config and the generation config may each name no id, one, or several."""
        declared = [self.inner.eos_token_id, getattr(self.source.text_config, "eos_token_id", None)]
        with contextlib.suppress(OSError, ValueError):
            declared.append(GenerationConfig.from_pretrained(self.source.base).eos_token_id)
        lists = [entry if isinstance(entry, list) else [entry] for entry in declared if entry is not None]
        return [i for ids in lists for i in ids]

    def _undeclared_end_of_turn(self) -> list[int]:
        """Base models often have a chat template whose end of turn is not among their stop ids."""
        try:
            written = self._after_reply([])
        except UserError:
            return []
        if set(written) & set(self.stop_ids):
            return []
        special = {i for i, token in self.inner.added_tokens_decoder.items() if token.special}
        return [i for i in written if i in special][:1]

    @cached_property
    def fingerprint(self) -> str:
        return _fingerprint(self.inner)

    def sibling(self, name: str | None) -> Source | None:
        """Another model that is to read this tokenizer's ids, if one is named."""
        if name is None:
            return None
        other = Source(name, self.source.trust_remote_code)
        message = f"{name} must be the same kind of model as {self.source.name}, with the same tokenizer."
        require(other.kind == self.source.kind, message)
        require(_fingerprint(load_beside(other, AutoTokenizer)) == self.fingerprint, message)
        return other

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self.inner.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        return self.inner(text, add_special_tokens=False, verbose=False)["input_ids"]

    def render(self, messages: list[Message], open_reply: bool = True) -> str:
        """The text from which the model goes on. It continues a last message that is the assistant's."""
        if not self.templated:
            return "\n".join(text_of(message) for message in messages)
        content_of = _as_parts if self.reads_images else text_of
        messages = [message | {"content": content_of(message)} for message in messages]
        prefilled = messages[-1]["role"] == "assistant"
        options = {"continue_final_message" if prefilled else "add_generation_prompt": open_reply}
        try:
            return self.inner.apply_chat_template(messages, chat_template=self._template, tokenize=False, **options)
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(f"the model's chat template refused the messages: {brief(error)}") from None

    def encode_prompts(self, texts: list[str]) -> list[list[int]]:
        """A template writes its own special tokens. Without one the tokenizer adds them, but no end and one BOS."""
        encoded = self.inner(texts, add_special_tokens=not self.templated, return_attention_mask=False, verbose=False)
        rows = encoded["input_ids"]
        if self.templated:
            return rows
        encoder = self.source.kind == "encoder-decoder"
        for ids, text in zip(rows, texts, strict=True):
            if ids[:2] == [self.inner.bos_token_id] * 2:
                del ids[0]
            added_eos = ids[-1:] == [self.inner.eos_token_id] and not text.endswith(self.inner.eos_token)
            if added_eos and not encoder:
                del ids[-1]
        return rows

    def encode_with_images(self, text: str, images: Sequence[str | bytes]) -> list[int]:
        """The prompt's ids, with as many placeholders as the model needs for each image."""
        assert self.processor is not None
        require(self.templated, "images need a chat template, which says where they go")
        encoded = self.processor(text=[text], images=[open_images(images)], add_special_tokens=False)
        return list(encoded["input_ids"][0])

    def pixels(self, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        """The image arguments of a forward pass over these prompts, of which any may have no image."""
        images = [open_images(prompt.images) for prompt in prompts if prompt.images]
        if not images:
            return {}
        # Through the whole processor, which has its own settings for the images, and wants a text with their places.
        texts = [self.render([{"role": "user", "content": [{"type": "image"}] * len(row)}]) for row in images]
        inputs = self.processor(text=texts, images=images, padding=True, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name.startswith(("pixel_", "image_"))}

    def stops(self, episode: Episode) -> bool:
        """Whether the token just sampled ends the turn."""
        if episode.ids[-1] in self.stop_ids:
            return True
        for stop in self.stop:
            reach = len(stop.encode()) + 1  # a token is at least one byte
            start = max(episode.turn_start, len(episode.ids) - reach)
            if stop in self.decode(episode.ids[start:], special=True):
                return True
        return False

    def close_turn(self, episode: Episode) -> None:
        """Record the text of the turn just sampled, up to the end of any stop string."""
        ids = episode.ids[episode.turn_start :]
        text = self.decode(ids[:-1] if ids[-1] in self.stop_ids else ids)
        end = min((text.index(stop) + len(stop) for stop in self.stop if stop in text), default=len(text))
        episode.turns.append({"role": "assistant", "content": text[:end]})

    def _after_reply(self, messages: list[Message]) -> list[int]:
        """The ids that the template writes after a reply: its end, these messages, and the next reply's start."""
        talk = [{"role": "user", "content": "."}, {"role": "assistant", "content": _REPLY}, *messages]
        return self.encode(self.render(talk, open_reply=bool(messages)).partition(_REPLY)[2])

    def between_turns(self, episode: Episode, messages: list[Message]) -> list[int]:
        """The ids that lead from the episode's last reply, through `messages`, to the next reply."""
        ids = self._after_reply(messages)
        # The reply has its own stop token, and sampled ids stay as they are.
        repeats_stop = episode.ids[-1] in self.stop_ids and ids and ids[0] in self.stop_ids
        return ids[1:] if repeats_stop else ids

    @cached_property
    def _end_of_reply(self) -> list[int]:
        written = [i for i in self._after_reply([]) if i in self.stop_ids]
        return (written or self.stop_ids)[:1]

    def encode_reply(self, message: Message, finished: bool) -> list[int]:
        """A stored reply as the policy would have sampled it: with an end token, unless it was cut."""
        if not (message.get("tool_calls") and self.templated):
            return self.encode(text_of(message)) + self._end_of_reply * finished
        asked = [{"role": "user", "content": "."}]
        conversation = self.render([*asked, message], open_reply=False)
        ids = self.encode(conversation.removeprefix(self.render(asked)))
        end = next((i for i, token in enumerate(ids) if token in self.stop_ids), len(ids))
        return ids[:end] + self._end_of_reply * finished
