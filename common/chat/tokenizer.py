"""Convert between text and token ids: prompts, stop tokens, and the turns of a conversation."""

import contextlib
import copy
import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from common.chat.control import BREAK, TAGS
from common.chat.images import load_processor, open_images, processor_template
from common.chat.messages import as_messages, json_object, text_of
from common.chat.reasoning import THINK, with_thought
from common.chat.template import Options, Template, stop_clock
from common.episodes import Episode, Message, Prompt
from common.errors import UserError, located, require
from common.models.loader import Source, load_beside


def _fingerprint(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


def _valid(text: str) -> str:
    require(not re.search("[\ud800-\udfff]", text), "the text has half of a surrogate pair, which is not a character")
    return text


def _cut(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) + len(stop) for stop in stops if stop in text), default=len(text))]


class Tokenizer:
    def __init__(
        self,
        model: str,
        *,
        trust_remote_code: bool = False,
        chat_template: bool = True,
        chat_template_kwargs: str = "",
        stop: Sequence[str] = (),
        processor_options: str = "",
        now: datetime | None = None,
    ) -> None:
        """`now` is the time that chat templates see. It is fixed, so that a prompt is the same after a resume.

        The other arguments are the flags of the same names.
        """
        require(all(stop), "--stop takes strings that are not empty.")
        self.source = source = Source(model, trust_remote_code)
        self.stop, self.processor_options = stop, processor_options
        self.reads_images = source.kind == "image-text"
        require(not processor_options or self.processor, "--processor-options needs an image-text model.")
        self.inner = load_beside(source, AutoTokenizer)
        require(len(self.inner) > len(self.inner.all_special_ids), f"{source.name} has no tokenizer files.")

        self.vocab_size = getattr(source.text_config, "vocab_size", len(self.inner))  # the embedding rows

        # These tokens are never sampled: the model fails on a placeholder that has no image.
        placeholders = [getattr(source.config, f"{name}_token_id", None) for name in ("image", "video", "audio")]
        self.placeholder_ids: list[int] = [i for i in placeholders if self.reads_images and i is not None]

        self.processor_template = processor_template(source) if self.reads_images else None
        self.templated = chat_template and bool(self.processor_template or self.inner.chat_template)
        self.template = self._load_template(now or datetime.now()) if self.templated else None
        with located("--chat-template-kwargs"):
            self.template_options = json_object(chat_template_kwargs or {}, "it")
            require(self.templated or not self.template_options, f"{model} is run without a chat template")

        added = self.inner.added_tokens_decoder.items()
        self.hidden_ids = {i for i, token in added if token.special and not TAGS.fullmatch(token.content)}
        self.declared_stop_ids = self._declared_stop_ids()
        self.stop_ids = [*self.declared_stop_ids]
        with contextlib.suppress(UserError):
            if self.template:  # many configs omit the end of a turn
                self.stop_at(self.template.end_of_turn())

    def _load_template(self, now: datetime) -> Template:
        own = self.inner.get_chat_template
        sources = [self.processor_template] * 2 if self.processor_template else [own(), own(tools=[{}])]
        plain, with_tools = (stop_clock(source, now) for source in sources)
        return Template(self.inner, self.source.name, plain, with_tools, parts=self.reads_images)

    @cached_property
    def processor(self) -> Any:
        """None for a model that reads only text."""
        return load_processor(self.source, self.processor_options) if self.reads_images else None

    def _declared_stop_ids(self) -> list[int]:
        """The tokenizer, the config and the generation config may each name no id, one, or several."""
        declared = [self.inner.eos_token_id, getattr(self.source.text_config, "eos_token_id", None)]
        with contextlib.suppress(OSError, ValueError):
            shipped = GenerationConfig.from_pretrained(self.source.base, revision=self.source.commit)
            declared.append(shipped.eos_token_id)
        lists = [entry if isinstance(entry, list) else [entry] for entry in declared if entry is not None]
        return [i for ids in lists for i in ids]

    def stop_at(self, ending: str, last: bool = False) -> None:
        """Make the first or `last` special token of this text a stop token, unless the text has one already."""
        written = self.encode(ending)
        special = [i for i in written if i in self.hidden_ids]
        if special and not set(written) & set(self.stop_ids):
            self.stop_ids.append(special[-1 if last else 0])

    @cached_property
    def fingerprint(self) -> str:
        return _fingerprint(self.inner)

    def sibling(self, name: str | None) -> Source | None:
        """The source of another model that reads the same token ids, such as a reference. None if `name` is None."""
        if name is None:
            return None
        other = Source(name, self.source.trust_remote_code)
        message = f"{name} must be the same kind of model as {self.source.name}, with the same tokenizer."
        require(other.kind == self.source.kind, message)
        require(_fingerprint(load_beside(other, AutoTokenizer)) == self.fingerprint, message)
        return other

    def require_same_end(self, teacher: Source) -> None:
        """A teacher with another end token scores the policy's end token as a mistake, and teaches it not to stop."""
        other = Tokenizer(teacher.name, trust_remote_code=teacher.trust_remote_code, chat_template=self.templated)
        if other.inner.eos_token_id != self.inner.eos_token_id or not set(other.stop_ids) <= set(self.stop_ids):
            theirs, ours = (
                ", ".join(x.inner.convert_ids_to_tokens([*dict.fromkeys(x.stop_ids)])) for x in (other, self)
            )
            cause = f"The teacher {teacher.name} ends a completion with {theirs}, and {self.source.name} with {ours}."
            raise UserError(f"{cause} The policy would learn never to stop. Use two models with the same end token.")

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Special tokens are left out unless `special` is set. Reasoning and answer tags are always kept."""
        shown = [i for i in ids if special or i not in self.hidden_ids]
        return self.inner.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        text = _valid(text)
        if self.template and BREAK in text:
            return self.template.control.spell(text)
        return self.inner(text, add_special_tokens=False, verbose=False)["input_ids"]

    def checked(self, ids: list[int]) -> list[int]:
        """Refuse a token that was added to the tokenizer and not to the model."""
        if max(ids, default=0) < self.vocab_size:
            return ids
        for i in ids:
            if i >= self.vocab_size and i not in self.placeholder_ids:
                cause = f"the token {self.decode([i], special=True)!r} has the id {i}, but the model has only"
                fix = "Call `resize_token_embeddings` on the model and save it, or take the token out of the text"
                raise UserError(f"{cause} {self.vocab_size} embeddings. {fix}")
        return ids

    def render(self, messages: list[Message], open_reply: bool = True, options: Options | None = None) -> str:
        """The prompt's text, for `encode`. A final assistant message is a prefill that the model continues."""
        if not self.template:
            return _valid("\n".join(map(text_of, messages)))
        return _valid(self.template.render(messages, options or {}, open_reply))

    def encode_prompts(self, texts: list[str]) -> list[list[int]]:
        """A template writes its own special tokens. Otherwise the tokenizer adds them, except EOS or a second BOS."""
        encoded = self.inner(texts, add_special_tokens=not self.templated, return_attention_mask=False, verbose=False)
        rows = encoded["input_ids"]
        if self.templated:
            return [self.encode(text) if BREAK in text else ids for text, ids in zip(texts, rows, strict=True)]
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
        require(self.templated, "images need a chat template, which says where they go")
        processor = self.processor
        if self.template and BREAK in text:
            processor = copy.copy(processor)
            processor.tokenizer = self.template.control.speller
        encoded = processor(text=[text], images=[open_images(images)], add_special_tokens=False)
        return list(encoded["input_ids"][0])

    def pixels(self, prompts: Sequence[Prompt]) -> dict[str, Tensor]:
        """The image arguments of a forward pass over these prompts. Some prompts may have no image."""
        images = [open_images(prompt.images) for prompt in prompts if prompt.images]
        if not images:
            return {}
        # Call the whole processor, because it has its own image settings. It needs a text with placeholders.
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

    def _turn_ids(self, episode: Episode) -> list[int]:
        ids = episode.ids[episode.turn_start :]
        return ids[:-1] if ids[-1] in self.stop_ids else ids

    def split_turn(self, episode: Episode) -> tuple[str, str, str]:
        """The turn just sampled, with its special tokens, and then its thought and its answer."""
        assert self.template
        thinking, text = self.template.thinking, _cut(self.decode(self._turn_ids(episode), special=True), self.stop)
        before = [*episode.prompt.ids[-16:], *episode.ids[: episode.turn_start]][-16:]
        opened = self.decode(before, special=True).rstrip().endswith(thinking.open)
        return text, *thinking.split(thinking.open + text if opened else text)

    def read_turn(self, episode: Episode) -> Message:
        """The turn just sampled, up to the end of any stop string. Reasoning gets fields, unless it is in <think>."""
        template = self.template
        if template and template.thinking is not THINK:
            text, thought, answer = self.split_turn(episode)
            header, special = template.thinking.header, template.control.special
            if header and header not in text and special.search(text):  # it wrote only in other channels
                answer = ""
            return with_thought({"role": "assistant", "content": special.sub("", answer)}, thought)
        prefilled = as_messages(episode.prompt.content)[-1]["role"] == "assistant" and not episode.turns
        continues = (not template or prefilled) and self.source.kind != "encoder-decoder"
        # Some tokenizers drop a space at the start of a text. So decode a continuation behind another token.
        lead = self.encode("a") if continues else []
        content = self.decode([*lead, *self._turn_ids(episode)]).removeprefix(self.decode(lead))
        return {"role": "assistant", "content": _cut(content, self.stop)}
