"""Convert between text and token ids: prompts, stop tokens, and the turns of a conversation."""

import contextlib
import copy
import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from common.chat.control import BREAK, TAGS, any_of
from common.chat.images import copy_processor_files, load_processor, open_images, processor_template
from common.chat.messages import as_messages, conversation_of, json_object, text_of
from common.chat.reasoning import THINK, thought_of, with_thought
from common.chat.template import WORD, Options, Template, stop_clock
from common.episodes import Episode, Message, Prompt
from common.errors import UserError, located, require
from common.extras.agents.calls import SYNTAXES, Schemas, Syntax
from common.models.loader import Source, load_beside

QUESTION = {"role": "user", "content": "."}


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

        self._processor_template = processor_template(source) if self.reads_images else None
        self.templated = chat_template and bool(self._processor_template or self.inner.chat_template)
        self.template = self._load_template(now or datetime.now()) if self.templated else None
        with located("--chat-template-kwargs"):
            self.template_options = json_object(chat_template_kwargs or {}, "it")
            require(self.templated or not self.template_options, f"{model} is run without a chat template")
        self.calls: Syntax | None = None  # set once the run has tools

        added = self.inner.added_tokens_decoder.items()
        self._hidden = {i for i, token in added if token.special and not TAGS.fullmatch(token.content)}
        self.declared_stop_ids = self._declared_stop_ids()
        self.stop_ids = [*self.declared_stop_ids]
        with contextlib.suppress(UserError):
            if self.template:
                self.stop_at_end_of({"role": "assistant", "content": WORD}, {})

    def _load_template(self, now: datetime) -> Template:
        own = self.inner.get_chat_template
        sources = [self._processor_template] * 2 if self._processor_template else [own(), own(tools=[{}])]
        plain, with_tools = (stop_clock(source, now) for source in sources)
        return Template(self.inner, self.source.name, plain, with_tools, parts=self.reads_images)

    @cached_property
    def processor(self) -> Any:
        """None for a model that reads only text."""
        return load_processor(self.source, self.processor_options) if self.reads_images else None

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder)
        if self.reads_images:
            copy_processor_files(self.source, folder)
        if self.processor_options:
            self.processor.save_pretrained(folder)
        elif self._processor_template:
            (folder / "chat_template.jinja").write_text(self._processor_template, encoding="utf-8")

    def _declared_stop_ids(self) -> list[int]:
        """The tokenizer, the config and the generation config may each name no id, one, or several."""
        declared = [self.inner.eos_token_id, getattr(self.source.text_config, "eos_token_id", None)]
        with contextlib.suppress(OSError, ValueError):
            shipped = GenerationConfig.from_pretrained(self.source.base, revision=self.source.commit)
            declared.append(shipped.eos_token_id)
        lists = [entry if isinstance(entry, list) else [entry] for entry in declared if entry is not None]
        return [i for ids in lists for i in ids]

    def stop_at_end_of(self, message: Message, options: Options, last: bool = False) -> None:
        """Make the token that ends `message` a stop token. Many configs omit the end of a turn or of a tool call."""
        assert self.template
        written = self.encode(self.template.reply([QUESTION], message, options).rpartition(WORD)[2])
        special = [i for i in written if i in self._hidden]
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
        shown = [i for i in ids if special or i not in self._hidden]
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

    @property
    def _stop_pattern(self) -> re.Pattern[str]:
        return any_of(filter(None, (self.decode([i], special=True) for i in self.stop_ids)))

    def close_turn(self, episode: Episode) -> None:
        """Record the turn just sampled as a message, up to the end of any stop string."""
        ids = episode.ids[episode.turn_start :]
        episode.turns.append(self._read_reply(episode, ids[:-1] if ids[-1] in self.stop_ids else ids))

    def _read_reply(self, episode: Episode, ids: Sequence[int]) -> Message:
        """Decode a completion into a message. <think> reasoning stays in the content; other kinds get fields."""
        template, prefilled = self.template, as_messages(episode.prompt.content)[-1]["role"] == "assistant"
        continues = (not template or (prefilled and not episode.turns)) and self.source.kind != "encoder-decoder"
        # Some tokenizers drop a space at the start of a text. So decode a continuation behind another token.
        lead = self.encode("a") if continues else []
        content = self.decode([*lead, *ids]).removeprefix(self.decode(lead))
        message = {"role": "assistant", "content": _cut(content, self.stop)}
        if not template or (template.thinking is THINK and not self.calls):
            return message
        thinking, text = template.thinking, _cut(self.decode(ids, special=True), self.stop)
        before = [*episode.prompt.ids[-16:], *episode.ids[: episode.turn_start]][-16:]
        opened = self.decode(before, special=True).rstrip().endswith(thinking.open)
        thought, answer = thinking.split(thinking.open + text if opened else text)
        # A call inside a thought does not count. With channels, a call has a channel of its own.
        spoken = text if thinking.header else answer
        reader = self.calls or (SYNTAXES["gpt-oss"] if thinking.header else None)
        calls, rest = reader(spoken, episode.prompt.options.get("tools") or []) if reader else ([], spoken)
        if thinking is THINK:
            if not calls:
                return message
            thought, rest = "", text.removesuffix(answer) + rest
        elif thinking.header:
            no_answer = thinking.header not in text and (calls or template.control.special.search(text))
            rest = "" if no_answer else answer
        message = with_thought(message | {"content": template.control.special.sub("", rest)}, thought)
        return message | {"tool_calls": calls} if calls else message

    def between_turns(self, episode: Episode, messages: list[Message]) -> list[int]:
        """The token ids between the episode's last completion and the next one. They include `messages`."""
        if not self.template:
            return self.encode("".join(f"\n{text_of(message)}" for message in messages))
        past = conversation_of(episode)
        if past[-1]["role"] != "assistant":
            past = [*past, {"role": "assistant", "content": self.decode(episode.ids[episode.turn_start :])}]
        piece = self.template.between(past, messages, episode.prompt.options, self._stop_pattern)
        if episode.ids[-1] not in self.stop_ids:  # a stop string or an undeclared end token ended the completion
            return self.encode(piece.lead + piece.end + piece.rest)
        # The completion already ends with a stop token, and sampled ids are never changed.
        ids = self.encode(piece.end + piece.rest)
        return ids[1:] if piece.end and (piece.replaceable or ids[0] == episode.ids[-1]) else ids

    def encode_reply(self, message: Message, finished: bool, episode: Episode | None = None) -> list[int]:
        """Tokenize a stored completion as the next turn of `episode`. It ends with a stop token, unless truncated."""
        episode = episode or Episode(Prompt((), [QUESTION]))
        template, context, stops = self.template, conversation_of(episode), self.stop_ids
        plain = not (message.get("tool_calls") or thought_of(message))
        for typed in (self.decode([i], special=True) for i in stops if i in self._hidden):
            if text_of(message).rstrip().endswith(typed):  # the file was written with this model's end token
                message = message | {"content": text_of(message).rstrip().removesuffix(typed)}
        if not template:
            require(plain, "a completion with tool calls or a field for its reasoning needs a chat template")
            return self.encode(text_of(message)) + (stops[:1] if finished else [])
        options = episode.prompt.options
        if context[-1]["role"] == "assistant" and not episode.turns:
            require(plain, "a prefilled completion can continue only with text, not tool calls or reasoning")
            text = template.control.escape(text_of(message)) + template.ending(context[:-1], options)
        else:
            text = template.reply(context, message, options)
        # Encode after a special token, so that the tokenizer adds no space as it may at the start of a text.
        lead = self.decode(stops[:1], special=True)
        ids = self.encode(lead + text)
        ids = ids[1:] if lead and ids[:1] == stops[:1] and text[:1].strip() else self.encode(text)
        end = next((i for i, token in enumerate(ids) if token in stops), len(ids))
        if not finished:
            while end and not self.decode(ids[end - 1 : end]) and end < len(ids):
                end -= 1
            return ids[:end]
        if end < len(ids):
            return ids[: end + 1]
        # In GLM, a completion ends with the token that begins the next message.
        following = {"role": "tool" if message.get("tool_calls") else "user", "content": "."}
        after = self.encode(template.between([*context, message], [following], options, self._stop_pattern).end)
        if after and after[0] in stops:
            return ids + after[:1]
        if message.get("tool_calls") and not self.decode(ids[-1:]):  # the config does not declare the end of a call
            return ids
        return ids + stops[:1]

    def enable_calls(self, schemas: Schemas, options: dict[str, Any]) -> None:
        """Find the model's tool call syntax by rendering a sample call and parsing it. Raises if none matches."""
        template, name = self.template, self.source.name
        if not template:
            raise UserError(f"Tools need a chat template, and {name} is run without one.")
        properties = {"n": {"type": "integer", "description": "."}, "s": {"type": "string", "description": "."}}
        function = {"name": WORD, "description": ".", "parameters": {"type": "object", "properties": properties}}
        options = options | {"tools": [*schemas, {"type": "function", "function": function}]}
        calls = [{"type": "function", "function": {"name": WORD, "arguments": {"n": 1, "s": "a b"}}}]
        message = {"role": "assistant", "content": "", "tool_calls": calls}
        result = {"role": "tool", "name": WORD, "content": "."}
        try:
            require(WORD in template.render([QUESTION], options), f"{template.name} does not render tools")
            self.stop_at_end_of(message, options, last=True)
            text = self._stop_pattern.split(template.reply([QUESTION], message, options))[0]
            template.between([QUESTION, message], [result], options, self._stop_pattern)
        except UserError as error:
            raise UserError(f"{name} cannot use tools: {error}.") from None
        text = text if template.thinking.header else template.thinking.split(text)[1]
        fitting = [syntax for syntax in SYNTAXES.values() if syntax(text, options["tools"])[0] == calls]
        known = "; ".join(SYNTAXES)
        require(fitting, f"{name} cannot use tools: its tool call format is not supported. Supported: {known}.")
        self.calls = fitting[0]
