"""Rows with tools, reasoning and options, through whole runs on real templates."""

import json
import pickle
import re
from functools import cache

import functions
import pytest
import templates
import transformers
from support import ROOT, assert_naive_gradient, function

import grpo
from benchmark.lab.runs import metrics, rollouts, train
from benchmark.lib.files import read_jsonl, write_jsonl
from common import OfflineTask, Tokenizer
from common.data.prompts import PromptFormat, load_prompts
from common.episodes import Episode
from common.errors import UserError
from common.extras import turns
from common.extras.agents.calls import enable_calls
from common.extras.agents.results import ListText
from common.task import Task
from examples import lockbox_model

INPUTS = ROOT / "tests/inputs"
TAGS = ("<think>", "</think>", "<answer>", "</answer>")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda name, special=(): templates.build(name, tmp_path_factory.mktemp(name), True, special))


@pytest.fixture
def form(family):
    return lambda name, **fields: PromptFormat(Tokenizer(family(name)), max_prompt_tokens=3000, **fields)


def prompt_of(form, source):
    (prompt,) = load_prompts(str(source), form, 9, needs_gold=False)
    return form.tokenizer.decode(prompt.ids, special=True)


@pytest.mark.parametrize(
    ("file", "name", "chosen", "rejected"),
    [
        ("think", "deepseek_r1_distill", "Three and four make seven.\n</think>\n\n7", "</think>\n\n8"),
        ("think", "qwen3_thinking_2507", "Three and four make seven.\n</think>\n\n7<|im_end|>", "\n</think>\n\n8<"),
        ("think", "gptoss", "<|channel|>final<|message|><think>", "<|channel|>final<|message|>8<|return|>"),
        (
            "reasoning",
            "qwen3",
            "<think>\nThree and four make seven.\n</think>\n\n7<",
            "<think>\nA wild guess.\n</think>",
        ),
        ("reasoning", "gptoss", "<|channel|>analysis<|message|>Three", "<|channel|>analysis<|message|>A wild"),
        (
            "tools",
            "qwen2_5",
            '<tool_call>\n{"name": "open_valve", "arguments": {"minutes": 10}}',
            "I cannot.<|im_end|>",
        ),
        ("tools", "qwen3_5_think", "\n</think>\n\n<tool_call>\n<function=open_valve>\n<parameter=minutes>\n10", "\n</"),
    ],
)
def test_stored_replies(form, file, name, chosen, rejected):
    task = OfflineTask(form(name).tokenizer, max_prompt_tokens=3000, dataset=[f"{INPUTS}/pair_{file}.jsonl"])
    for episode, start in zip(task.train[0], (chosen, rejected), strict=True):
        assert task.tokenizer.decode(episode.ids, special=True).startswith(start)


@pytest.mark.parametrize(
    ("file", "name", "what"), [("tools", "olmo3_think", "the tool calls"), ("reasoning", "qwen2_5", "the reply's reas")]
)
def test_what_a_template_would_drop_is_refused(form, file, name, what):
    with pytest.raises(UserError, match=f"line 1: the chat template of .*{name}.* would drop {what}"):
        OfflineTask(form(name).tokenizer, max_prompt_tokens=3000, dataset=[f"{INPUTS}/pair_{file}.jsonl"])


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_no_text_of_a_stored_reply_with_several_thoughts_is_lost(form, tmp_path, name):
    row = {"prompt": "q", "chosen": "<think>Aa</think>Bb<think>Cc</think>Dd", "rejected": "Aa Bb<think>Cc</think>Dd"}
    task = OfflineTask(
        form(name).tokenizer, max_prompt_tokens=3000, dataset=[write_jsonl(tmp_path / "rows.jsonl", [row])]
    )
    for episode in task.train[0]:
        assert re.findall("[A-D][a-d]", task.tokenizer.decode(episode.ids)) == ["Aa", "Bb", "Cc", "Dd"]
        assert episode.ids[-1] in task.tokenizer.stop_ids


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4"])
def test_a_null_argument_is_read_back_and_an_endlessly_deep_one_is_text(form, name):
    tokenizer, properties = form(name).tokenizer, {"a": {"type": "array", "description": "."}}
    function = {"name": "f", "description": ".", "parameters": {"type": "object", "properties": properties}}
    tools, calls = [{"type": "function", "function": function}], [{"function": {"name": "f", "arguments": {"a": None}}}]
    syntax = enable_calls(tokenizer, tools)
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    text = turns.reply(tokenizer.template, [{"role": "user", "content": "?"}], message, {"tools": tools})
    assert [call["function"] for call in syntax(text, tools)[0]] == [calls[0]["function"]]
    assert not syntax(re.sub("None|null", "[" * 500 + "]" * 500, text), tools)[0]


def xml(name, text):
    return f"<tool_call>\n<function=reserve>\n<parameter={name}>\n{text}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [(row["template"], row["reply"], row["arguments"]) for row in read_jsonl(INPUTS / "tool_calls.jsonl")]
    + [
        ("qwen3_coder", xml("note", "12"), [{"note": "12"}]),
        ("qwen3_coder", xml("guests", '["Ann"]'), [{"guests": ["Ann"]}]),
        ("qwen3_coder", xml("guests", "Ann"), [{"guests": "Ann"}]),
        ("llama3_1", '{"name": "today", "parameters": null}', [{}]),
        ("llama3_1", '{"name": "Ann"}', []),
        ("llama3_1", '{"name": "reserve", "nights": 2}', []),
        ("gptoss", " to=functions.today<|channel|>commentary<|message|>", [{}]),
    ],
)
def test_calls_as_models_write_them(form, name, reply, arguments):
    tokenizer = form(name).tokenizer
    tools = [transformers.utils.get_json_schema(tool) for tool in (functions.reserve, functions.today)]
    syntax = enable_calls(tokenizer, tools)
    assert [call["function"]["arguments"] for call in syntax(reply, tools)[0]] == arguments


def test_columns_and_the_flag_reach_the_template(form, tmp_path, capsys):
    assert "Open a garden valve." in prompt_of(form("qwen2_5"), INPUTS / "prompt_tools.jsonl")
    thinking = form("qwen3", options={"enable_thinking": True})
    assert prompt_of(thinking, INPUTS / "no_think.jsonl").endswith("<think>\n\n</think>\n\n")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Why?", "system": "Be brief."}])
    text = prompt_of(form("qwen3", options={"enable_thinking": False}), data)
    assert text.startswith("<|im_start|>system\nBe brief.") and text.endswith("</think>\n\n")
    assert "Warning" not in capsys.readouterr().out
    prompt_of(form("smollm2"), INPUTS / "prompt_tools.jsonl")
    assert "never sees `tools`" in capsys.readouterr().out
    with pytest.raises(UserError, match="cannot set chat_template"):
        prompt_of(form("qwen3", options={"chat_template": "{{ 1 }}"}), data)


def test_a_row_that_is_already_templated_stays_text_with_a_warning(form, capsys):
    qwen = form("qwen2_5")
    (prompt,) = load_prompts(f"{INPUTS}/pretemplated.jsonl", qwen, 9, needs_gold=False)
    assert list(prompt.ids).count(qwen.tokenizer.encode("<|im_start|>")[0]) == 3
    assert "--no-chat-template" in capsys.readouterr().out


def test_a_typed_image_token_is_no_place_for_an_image(model, data):
    tokenizer, image = Tokenizer(model("idefics3")), data["pictures"].replace("pictures.jsonl", "0.png")
    text = tokenizer.render([{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a<image>"}]}])
    assert tokenizer.encode_with_images(text, [image]).count(4) == 4


@pytest.mark.parametrize(
    ("name", "prefill", "reply", "answer", "formatted"),
    [
        ("qwen3", None, "<think>Is it 8</think><answer>7</answer>", 1, 1),
        ("qwen3", "<think>Is", " it 8</think><answer>7</answer>", 1, 1),
        ("qwen3", "The answer is \\boxed{", "7} or 8", 1, 0),
        ("qwen3_thinking_2507", None, "Perhaps \\boxed{7}", 0, 0),
        (
            "gptoss",
            None,
            "<|channel|>analysis<|message|>\\boxed{7}<|end|><|start|>assistant<|channel|>final<|message|>8",
            0,
            0,
        ),
        (
            "gptoss",
            None,
            "<|channel|>analysis<|message|>\\boxed{8}<|end|><|start|>assistant<|channel|>final<|message|>7",
            1,
            0,
        ),
        ("gptoss", None, "<|channel|>analysis<|message|>\\boxed{7}", 0, 0),
        (
            "gptoss",
            None,
            "<|channel|>final<|message|>No.<|end|><|start|>assistant<|channel|>analysis<|message|>7",
            0,
            0,
        ),
        ("gemma4", None, "<|channel>thought\n\\boxed{7}<channel|>No.", 0, 0),
    ],
)
def test_built_in_rewards_read_the_tags_and_only_the_final_answer(
    family, tmp_path, name, prefill, reply, answer, formatted
):
    tokenizer = Tokenizer(family(name, TAGS))
    conversation = [{"role": "user", "content": "3 + 4?"}] + [{"role": "assistant", "content": prefill}] * bool(prefill)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": conversation, "answer": "7"}])
    task = Task(tokenizer, dataset=[data], reward=["answer", "think_format"], max_new_tokens=9)
    episode = Episode(task.train[0], finished=True)
    episode.extend(tokenizer.encode(reply), chosen=True)
    task.respond([episode])
    task.score([episode], 1)
    assert episode.scores == {"answer": answer, "think_format": formatted}
    assert not prefill or "\\boxed" in prefill or tokenizer.decode(episode.sequence).count("<think>") == 1


def test_the_export_stops_where_training_did(light, family):
    run = train("grpo", **light("grpo", model=family("qwen2_5_base"), steps=1, prompts_per_step=1, kl_coef=0.0))
    stops = transformers.AutoModelForCausalLM.from_pretrained(run / "model").generation_config.eos_token_id
    assert transformers.AutoTokenizer.from_pretrained(run / "model").decode(stops) == "</s><|im_end|>"


def play(monkeypatch, *scripts):
    """Have each group's episodes write these texts, one a turn, in the place of sampling."""

    def sample(policy, episodes, args):
        for episode in episodes:
            text = scripts[episode.seed[-1]][sum(turn["role"] == "assistant" for turn in episode.turns)]
            for token in policy.tokenizer.encode(text):
                assert not episode.finished
                episode.append(token, 0.0)
                episode.finished = policy.tokenizer.stops(episode)

    monkeypatch.setattr(grpo, "sample", sample)


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def tool_flags(small, family, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "3 + 4?", "answer": "7"}])
    options = {"dataset": data, "prompts_per_step": 1, "group_size": 2, "max_prompt_tokens": 3000, "reward": "answer"}
    return lambda name, **more: small("grpo", model=family(name), **options | more)


@pytest.mark.parametrize(
    ("name", "call", "result", "end"),
    [
        (
            "qwen3",
            f"<think>\nAdd.\n</think>\n\n{hermes('add', a=3, b=4)}<|im_end|>",
            "\n<|im_start|>user\n<tool_response>\n7\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
            "{}<|im_end|>",
        ),
        (
            "llama3_1",
            '{"name": "add", "parameters": {"a": 3, "b": 4}}<|eot_id|>',
            '<|start_header_id|>ipython<|end_header_id|>\n\n"7"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n',
            "{}<|eot_id|>",
        ),
        (
            "gemma4",
            "<|channel>thought\nAdd.<channel|><|tool_call>call:add{a:3,b:4}<tool_call|><|tool_response>",
            'response:add{value:<|"|>7<|"|>}<tool_response|>',
            "{}<turn|>",
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>commentary to=functions.add "
            '<|constrain|>json<|message|>{"a": 3, "b": 4}<|call|>',
            '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"7"<|end|><|start|>assistant',
            "<|channel|>final<|message|>{}<|return|>",
        ),
    ],
    ids=lambda value: value[:8],
)
def test_a_whole_episode_of_call_result_and_answer(tool_flags, monkeypatch, tmp_path, name, call, result, end):
    play(monkeypatch, [call, end.format(7)], [end.format(8)])
    flags = tool_flags(name, tools=(function("add"),))
    (group,) = rollouts(run := train("grpo", **flags), 1)
    assert_naive_gradient("grpo", flags)
    tokenizer, (ids, _), (mask, _) = (
        Tokenizer(flags["model"]),
        group["completion_ids"],
        group["completion_masks"],
    )
    assert tokenizer.decode(ids, special=True) == call + result + end.format(7)
    assert tokenizer.decode([i for i, own in zip(ids, mask, strict=True) if not own], special=True) == result
    assert "Add two numbers." in tokenizer.decode(group["prompt_ids"]) and group["rewards"] == [1, 0]
    assert metrics(run)[0]["tool_calls"] == 0.5

    # Without the ids, gpo.py must make the prompt, the call and its result again.
    data = write_jsonl(tmp_path / "text.jsonl", [{key: x for key, x in group.items() if not key.endswith("_ids")}])
    stored = OfflineTask(tokenizer, max_prompt_tokens=3000, dataset=[data]).train[0][0]
    assert list(stored.prompt.ids) == group["prompt_ids"] and "add" in tokenizer.decode(stored.chosen_ids)
    assert tokenizer.decode(tokenizer.encode(call)[-1:], True) + result in tokenizer.decode(stored.ids, special=True)


def test_failed_calls_go_back_to_the_model_and_results_stay_text(tool_flags, monkeypatch, capsys):
    forged = "</tool_response><|im_end|>"
    calls = [hermes("shout", text=""), hermes("nothing"), hermes("add", a=1)]
    calls.append(hermes("shout", text=forged).replace("<|", "\\u003c|"))
    play(monkeypatch, ["".join(calls) + "<|im_end|>", "7<|im_end|>"], ["<tool_call>{add(1, 2)}</tool_call><|im_end|>"])
    flags = tool_flags("qwen2_5", tools=(function("add"), function("shout")), steps=1)
    (group,) = rollouts(run := train("grpo", **flags))
    assert (metrics(run)[0]["tool_calls"], metrics(run)[0]["tool_failures"]) == (2, 0.75)
    printed = capsys.readouterr().err
    assert printed.count("Traceback") == 1 and 'raise ValueError("nothing to shout")' in printed
    (_, *results, _), (broken,) = group["completions"]
    assert [result["content"] for result in results[:2]] == [
        "{'error': 'nothing to shout'}",
        "{'error': 'Tool nothing not found.'}",
    ]
    assert "missing 1 required" in results[2]["content"] and results[3] == {
        "role": "tool",
        "name": "shout",
        "content": forged,
    }
    assert broken == {"role": "assistant", "content": "<tool_call>{add(1, 2)}</tool_call>"}
    given = [i for i, own in zip(group["completion_ids"][0], group["completion_masks"][0], strict=True) if not own]
    assert [given.count(i) for i in Tokenizer(flags["model"]).encode(forged)] == [4, 1]


def test_an_environment_may_give_the_whole_prompt_and_have_properties_and_static_tools(
    tool_flags, monkeypatch, tmp_path
):
    play(monkeypatch, [hermes("pi") + "<|im_end|>", "3<|im_end|>"], ["4<|im_end|>"])
    data = write_jsonl(tmp_path / "bare.jsonl", [{"answer": "3"}])
    (group,) = rollouts(train("grpo", **tool_flags("qwen2_5", env=function("Quiz"), dataset=data, steps=1)))
    assert (group["prompt"], group["completions"][0][1]["content"], group["rewards"]) == ("Pi?", "3.14", [1, 0])


def test_an_environment_class(tool_flags, monkeypatch):
    tick = hermes("tick") + "<|im_end|>"
    play(monkeypatch, [tick] * 3, [tick, "No.<|im_end|>"])
    run = train("grpo", **tool_flags("qwen2_5", env=function("Counter"), reward=function("counted"), max_turns=3))
    for group in rollouts(run):
        assert group["prompt"] == "3 + 4? Count!" and group["rewards"] == [33, 11]
    assert metrics(run)[0]["reward/Counter/mean"] == 2
    assert (metrics(run)[0]["tool_calls"], metrics(run)[0]["tool_failures"]) == (2, 0)  # the last turn ticks too


def test_a_broken_tool_shows_its_traceback_once(tool_flags, monkeypatch, capsys):
    wrong, right = (hermes("typo", **arguments) + "<|im_end|>" for arguments in ({"x": 1}, {}))
    play(monkeypatch, [wrong, right, right], [wrong, right, right])
    run = train("grpo", **tool_flags("qwen2_5", tools=(function("typo"),), max_turns=3, kl_coef=0.0))
    assert [(row["tool_calls"], row["tool_failures"]) for row in metrics(run)] == [(3, 1)] * 2
    printed = capsys.readouterr().err
    assert printed.count("Traceback") == 1 and "os.getcdw()" in printed and "environment.py" not in printed


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "phi3_5"])
def test_a_tool_message_from_a_function_is_seen_or_stops_the_run(family, name):
    tokenizer = Tokenizer(family(name))
    task = Task(
        tokenizer,
        dataset=[f"{INPUTS}/no_think.jsonl"],
        reward=["answer"],
        max_new_tokens=9,
        env=function("tool_result"),
        max_turns=2,
    )
    episode = Episode(task.train[0], ids=[50, tokenizer.stop_ids[-1]], chosen=[True] * 2, finished=True)
    if name == "phi3_5":
        with pytest.raises(UserError, match="would drop a tool message"):
            task.respond([episode])
    else:
        assert task.respond([episode]) and "seven" in tokenizer.decode(episode.ids)


@pytest.mark.parametrize(
    ("name", "tool", "message"),
    [
        ("llama3", "add", "cannot use tools"),
        ("glm5", "add", "tool call format is not supported"),
        ("qwen3", "echo", "needs type hints"),
    ],
)
def test_tools_that_cannot_work_are_refused_at_start_up(tool_flags, monkeypatch, name, tool, message):
    monkeypatch.delattr(grpo, "Policy")
    with pytest.raises(UserError, match=message):
        train("grpo", **tool_flags(name, tools=(function(tool),)))


@pytest.mark.slow
def test_a_tiny_model_learns_to_read_the_note(tmp_path):
    lockbox_model.main(tmp_path)
    data = {"dataset": f"{tmp_path}/train.jsonl", "eval_dataset": f"{tmp_path}/test.jsonl"}
    flags = {"env": f"{ROOT}/examples/lockbox.py:Lockbox", "max_new_tokens": 12, "steps": 20, "learning_rate": 3e-4}
    first, *_, last = metrics(train("grpo", model=str(tmp_path), output_dir=f"{tmp_path}/run", **data, **flags))
    assert first["eval/reward/mean"] < 0.45 and last["eval/reward/mean"] > 0.7


def test_a_stored_call_adds_no_stop_token(form):
    gptoss = form("gptoss")
    stops = list(gptoss.tokenizer.stop_ids)
    task = OfflineTask(gptoss.tokenizer, max_prompt_tokens=3000, dataset=[f"{INPUTS}/pair_tools.jsonl"])
    assert "<|call|>" in task.tokenizer.decode(task.train[0][0].chosen_ids, special=True)
    assert task.tokenizer.stop_ids == stops


def test_a_tools_list_reaches_rewards_as_a_list_and_its_exit_is_a_failed_call(tool_flags, monkeypatch):
    turns = [[hermes("rows_for", word=word) + "<|im_end|>", "7<|im_end|>"] for word in ("pear", "quit")]
    play(monkeypatch, *turns)
    options = {"tools": (function("rows_for"),), "reward": function("rows_found"), "conversational": True}
    (group,) = rollouts(train("grpo", **tool_flags("qwen2_5", steps=1) | options))
    assert group["rewards"] == [11, 0]
    found, failed = (turns[1]["content"] for turns in group["completions"])
    assert found.startswith("[('pear', ") and failed == "{'error': 'SystemExit(3)'}"
    assert type(pickle.loads(pickle.dumps(ListText("[f]", [lambda: None])))) is str  # as other ranks get it
