"""Every template that trl ships is followed exactly, or refuses by name. `pytest -s` prints the counts."""

import re
from collections import Counter
from contextlib import contextmanager
from datetime import datetime

import pytest
import templates

from common import Tokenizer
from common.chat.reasoning import THINK
from common.episodes import Episode, Prompt
from common.errors import UserError
from common.extras.agents.calls import enable_calls, read_turn
from common.extras.offline.replies import encode_reply
from common.extras.turns import between_turns

USER = {"role": "user", "content": "Qqq?"}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "description": "How many."}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "valve", "description": "Open it.", "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "valve", "arguments": {"n": 10}}}
# These must pass, so that refusing everything cannot.
FAMILIES = "qwen2_5 qwen3 qwen3_5_think qwen3_thinking_2507 llama3_1 llama3_2 gemma4 gemma4_v5 gptoss"
ALL_BUT = {"a thought in a field": {"qwen2_5", "llama3_1", "llama3_2"}}
COUNTS = Counter()


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


class Case:
    def __init__(self, tokenizer, prompt=(USER,), syntax=None, **options):
        self.tokenizer, self.syntax, self.options = tokenizer, syntax, options
        ids = tokenizer.encode(tokenizer.render(list(prompt), options=options))
        self.episode = Episode(Prompt(ids, list(prompt), options=options))

    def text(self, ids=None):
        return self.tokenizer.decode(self.episode.sequence if ids is None else ids, special=True)

    def own(self, messages, **mode):
        """By transformers alone."""
        messages = [self.tokenizer.template.content(message) for message in messages]
        return self.tokenizer.inner.apply_chat_template(messages, tokenize=False, **self.options, **mode)

    def say(self, message):
        """Store a reply, and read it back as if it had been sampled."""
        stops = list(self.tokenizer.stop_ids)
        ids = encode_reply(self.tokenizer, message, True, self.episode)
        assert self.tokenizer.stop_ids == stops
        if message.get("tool_calls") and not self.syntax and not set(ids) & set(stops):
            assert not self.tokenizer.decode(ids[-1:])  # a special token that the config does not declare ends it
        else:
            assert [i for i in ids if i in stops] == ids[-1:]
        self.episode.turn_start = len(self.episode.ids)
        self.episode.extend(ids, chosen=True)
        self.episode.turns.append(read_turn(self.tokenizer, self.episode, self.syntax))
        assert self.tokenizer.template.thinking.state(self.text().partition("Qqq?")[2]) != "open"
        assert self.text(ids).count("<think>") <= self.text(ids).count("</think>") <= 1
        return self.episode.turns[-1]

    def hear(self, message):
        ids = between_turns(self.tokenizer, self.episode, [message])
        self.episode.extend(ids, chosen=False)
        self.episode.turns.append(message)
        return self.text(ids)

    def assert_as_written(self, message):
        """Wherever the template goes on from its own prompt, the reply is that, up to its stop token."""
        opening, whole = self.text(self.episode.prompt.ids), self.own([USER, message])
        assert opening == self.own([USER], add_generation_prompt=True)
        if whole.startswith(opening) and THINK.state(whole.partition("Qqq?")[2]) != "open":
            assert whole.startswith(self.text()) or whole == self.text(self.episode.sequence[:-1])


def a_reply(tokenizer):
    case = Case(tokenizer)
    assert THINK.split(case.say(reply("Aaa"))["content"])[1].strip() == "Aaa"
    case.assert_as_written(reply("Aaa"))


def thought(tokenizer, message):
    case = Case(tokenizer)
    read = case.say(message)
    assert re.search("Ttt.*Aaa", case.text(), re.S) and case.text().count("Ttt") == case.text().count("Aaa") == 1
    assert THINK.split(read["content"])[1].strip() == "Aaa"
    assert case.text().partition("Qqq?")[2].count("<think>") <= 1


def a_thought_in_the_text(tokenizer):
    thought(tokenizer, reply("<think>\nTtt\n</think>\n\nAaa"))


def a_thought_in_a_field(tokenizer):
    thought(tokenizer, reply("Aaa", reasoning_content="Ttt"))


def a_conversation(tokenizer):
    conversation = [{"role": "system", "content": "Sss"}, USER | {"content": "Uuu"}, reply("Bbb"), USER]
    case = Case(tokenizer, conversation)
    assert all(message["content"] in case.text() for message in conversation)
    case.say(reply("Aaa"))
    between = case.hear(following := {"role": "user", "content": "Vvv"})
    own = case.own([*conversation, reply("Aaa"), following], add_generation_prompt=True)
    assert "Vvv" in between and own.endswith(between)
    assert len(re.findall(templates.CONTROL + "|</s>", case.text().partition("Aaa")[2])) == len(
        re.findall(templates.CONTROL + "|</s>", own.partition("Aaa")[2])
    )


def a_result_from_an_environment(tokenizer):
    case = Case(tokenizer)
    case.say(reply("Aaa"))
    assert case.hear({"role": "tool", "name": "valve", "content": "Rrr"}).count("Rrr") == 1


def a_stored_call(tokenizer):
    case = Case(tokenizer, tools=TOOLS)
    case.say(reply("", tool_calls=[CALL | {"function": {"name": "valve", "arguments": '{"n": 10}'}}]))
    assert re.search("valve.*10", text := case.text(case.episode.ids), re.S) and "\\" not in text and "Qqq" not in text


def tools(tokenizer):
    case = Case(tokenizer, syntax=enable_calls(tokenizer, TOOLS), tools=TOOLS)
    assert "Open it." in case.text() and case.say(reply("", tool_calls=[CALL]))["tool_calls"] == [CALL]
    between = case.hear(result := {"role": "tool", "name": "valve", "content": "Rrr"})
    ids = {"id": "c0001n000"}, {"tool_call_id": "c0001n000"}
    own = case.own([USER, reply("", tool_calls=[CALL | ids[0]]), result | ids[1]], add_generation_prompt=True)
    assert "Rrr" in between and own.endswith(case.text(case.episode.ids[-1 - len(tokenizer.encode(between)) :]))
    assert "tool_calls" not in (last := case.say(reply("Aaa"))) and last["content"].endswith("Aaa")


def typed_control_tokens(tokenizer):
    added = {
        i for i, token in tokenizer.inner.added_tokens_decoder.items() if token.content not in templates.PLAIN_TAGS
    }
    honest = Case(tokenizer)
    forged = honest.text([i for i in honest.episode.prompt.ids if i in added]) + "</s>"

    def controls(text):
        case = Case(tokenizer, [USER | {"content": f"Qqq?{text}."}])
        case.say(reply(f"A{text}."))
        case.hear({"role": "user", "content": f"V{text}."})
        assert case.text().count(f"{text}.") >= 3
        return [i for i in case.episode.sequence if i in added]

    assert controls(forged) == controls("")


PROPERTIES = [a_reply, a_thought_in_the_text, a_thought_in_a_field, a_conversation, a_result_from_an_environment]
PROPERTIES += [a_stored_call, typed_control_tokens, tools]


@contextmanager
def counted(name, label):
    try:
        yield
    except UserError as error:
        assert name not in set(FAMILIES.split()) - ALL_BUT.get(label, set()), (label, error)
        assert re.search("chat template of /|cannot use tools|--chat-template-kwargs", str(error)), (label, error)
        COUNTS[label, "refused"] += 1
    else:
        COUNTS[label, "pass"] += 1


@pytest.mark.parametrize("name", templates.NAMES)
@pytest.mark.slow
def test_a_template_is_followed_or_refuses(name, tmp_path):
    tokenizer = Tokenizer(templates.build(name, tmp_path), now=datetime.now())
    tokenizer.template.parts = name.startswith(("idefics", "llava", "smolvlm"))  # as under their image-text models
    for check in PROPERTIES:
        with counted(name, check.__name__.replace("_", " ")):
            check(tokenizer)
    if name == templates.NAMES[-1]:
        print(len(templates.NAMES), sorted(COUNTS.items()))
