"""Built-in rewards, users' functions, and reward models."""

import asyncio
import math

import numpy as np
import peft
import pytest
import torch
import transformers
from support import ROOT
from tokenizers.processors import TemplateProcessing

from benchmark.lib import tiny, tiny_configs
from benchmark.lib.files import read_jsonl
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Prompt
from common.errors import UserCodeError, UserError
from common.extras.answers import matching as answers
from common.extras.answers import rewards as builtin_rewards
from common.rewards.reward_model import RewardModel
from common.rewards.scoring import Reward, Rewards, load_rewards
from examples.calculator import calculator


def talks(*replies):
    return [[{"role": "user", "content": "72?"}, {"role": "assistant", "content": reply}] for reply in replies]


@pytest.mark.parametrize(
    ("reply", "gold", "lenient", "strict"),
    [
        ("#### 72.", "72", 1, 1),
        ("so \\boxed{72}, after 3 steps", "72", 1, 1),
        ("<think>\\boxed{5}</think><answer>48 + 24 = 72</answer>", "72", 1, 1),
        ("#### Step 1\nadd\n#### 72 clips", "72", 1, 1),
        ("\\boxed{\\$1{,}234}", "1,234", 1, 1),
        ("\\boxed{\\frac{1}{2}}", "0.5", 1, 1),
        ("\\boxed{x^{2}}", "x^{2}", 1, 1),
        ("It is $1,234.00", "1,234", 1, 0),
        ("72 clips, in all", "72", 1, 0),
        ("It is \u22123.", "-3", 1, 0),
        (" paris.", "Paris", 1, 0),
        ("10-3", "-3", 0, 0),
        ("-3", "3", 0, 0),
        ("172", "72", 0, 0),
        ("72.5", "72", 0, 0),
        ("#### 5\nnot 72", "72", 0, 0),
        ("70, 71, 72", "72", 0, 0),
        ("71 or 72", "72", 0, 0),
        ("The point is (1, 3).", "3", 0, 0),
        ("So x is in $\\{-1, 3\\}$.", "3", 0, 0),
        ("So x is in $(-\\infty, 3]$.", "3", 0, 0),
        ("So x is in [3, ∞).", "3", 0, 0),
        ("\\boxed{(x, y, 3)}", "3", 0, 0),
        ("That is the total (1,234).", "1234", 1, 0),
        ("Of the balls (in all, 3), some are red.", "3", 1, 0),
        ("\\boxed{71} \\boxed{72}", "72", 0, 0),
        ("#### 71 72", "72", 0, 0),
        ("\\boxed{72\\pi}", "72", 0, 0),
        ("1/0", "72", 0, 0),
        ("The answer is 72!", "72", 1, 0),
        ("It is **72** km.", "72", 1, 0),
        ("\\boxed{72 \\text{ million}}", "72", 0, 0),
        ("So it is 72 + x.", "72", 0, 0),
        ("So the answer is (B) Mars.", "(B)", 1, 0),
        ("The answer is no.", "The answer is no", 1, 0),
        ("The answer is A or B.", "B", 0, 0),
        ("The answer is (B) or (C).", "B", 0, 0),
        ("The answer is not True.", "True", 0, 0),
        ("", "72", 0, 0),
    ],
)
def test_answers(reply, gold, lenient, strict):
    assert builtin_rewards.answer(talks(reply), [gold]) == [lenient]
    assert builtin_rewards.strict_answer(talks(reply), [gold]) == [strict]
    assert builtin_rewards.finished_answer(talks(reply, reply), [gold] * 2, [True, False]) == [lenient, 0]


NOT_TWO = r"- 2;-\,2;-(2);x=1 \text{ or } x=2;x = 1, x = 2;1=2;x^2 = 2;a+2;2-a;2(x+y);f(2);2θ;2 \, t;2½;2 Million;not 2"
TWO = r"x = 2;x_1 = 2;1 x 2 = 2;1 cup + 1 cup = 2 cups;2 \, \text{cm}^2;2 m;2g;2^\circ\text{C};2 (plums);\$2 a day"


@pytest.mark.parametrize("box", NOT_TWO.split(";") + TWO.split(";"))
def test_a_box_holds_the_number_and_no_more_than_its_name_and_unit(box):
    assert answers.is_correct(f"\\boxed{{{box}}}", "2") == (box in TWO.split(";"))


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("\\boxed{- \\frac{1}{2}}", "-0.5", "0.5"),
        ("It is negative 5.", "-5", "5"),
        ("It is -**5**.", "-5", "5"),
        ("Left over:\n- 5 apples", "5", "-5"),
        ("It takes 2½ cups.", "2.5", "2"),
        ("The answer is \\(B\\), because water boils.", "B", "C"),
        ("The answer is Yes. I hope this helps.", "yes", "no"),
        ("Answer: B\nThe other option is C.", "B", "C"),
        ("The answer is A. No wait, it is B.", None, "A"),
        ("The wrong answer is B.", None, "B"),
        ("There are 5! ways.", None, "5"),
        ("It is $\\pi + 3$.", None, "3"),
        ("The ratio is 2:3", None, "3"),
        ("<reasoning>Perhaps \\boxed{42}, but", None, "42"),
    ],
)
def test_answers_in_prose(reply, right, wrong):
    assert not answers.is_correct(reply, wrong) and (right is None or answers.is_correct(reply, right))


@pytest.mark.parametrize(
    "piece",
    ["9", "1,", "1,234", "\\boxed{", "<answer>", "<think>", "####", "(", "-", " ", "1 ", "$", "\\text{", "Answer: "],
)
def test_endless_replies_are_scored(piece):
    talk = talks(piece * 100_000)
    assert builtin_rewards.answer(talk, ["72"]) == builtin_rewards.think_format(talk, [""]) == [0]
    assert builtin_rewards.countdown(talk, [[1]], [72]) == [0]


@pytest.mark.parametrize("case", read_jsonl(ROOT / "tests/inputs/answers.jsonl"), ids=lambda case: case["kind"])
def test_answers_of_every_kind(case):
    reward = builtin_rewards.math_verify if case["kind"] == "math_verify" else builtin_rewards.answer
    assert reward(talks(case["reply"]), [answers.gold_answer(case["gold"])]) == [case["right"]]


def test_think_format():
    good = "<think>a < b</think>\n<answer>1</answer>\n"
    replies = [good, good[7:], good + "more", good * 2, "<answer>1</answer><think></think>"]
    assert builtin_rewards.think_format(talks(*replies), [""] * 5) == [1, 0, 0, 0, 0]
    assert builtin_rewards.think_format(talks(*replies[:2]), ["assistant:<think>\n"] * 2) == [0, 1]


@pytest.mark.parametrize(
    ("expression", "nums", "target", "score"),
    [
        ("8 / (3 - 8 / 3)", [3, 3, 8, 8], 24, 1),
        ("(1 + 2) * 3 = 9", "[3, 2, 1]", "9", 1),
        ("3 * 3", [3, 2, 1], 9, 0),
        ("99**98**97", [99, 98, 97], 1, 0),
        ("7 // 2", [7, 2], 3, 0),
        ("1 / (2 - 2)", [1, 2, 2], 0, 0),
        ("__import__('os').getpid()", [1], 1, 0),
    ],
)
def test_countdown(expression, nums, target, score):
    assert builtin_rewards.countdown(talks(f"<answer>{expression}</answer>"), [nums], [target]) == [score]


def test_math_verify():
    replies = talks(
        "\\boxed{\\frac{\\sqrt{2}}{2}}", "so $2^{-1/2}$", "\\boxed{2}", "\\boxed{1} \\boxed{2^{-1/2}}", "none"
    )
    assert builtin_rewards.math_verify(replies, ["\\frac{1}{\\sqrt{2}}"] * 5) == [1, 1, 0, 0, 0]
    assert builtin_rewards.math_verify(talks("That makes 1,234 in all.", "#### 1234"), ["1234"] * 2) == [1, 1]


def test_gold_answers():
    cells = ["a\n#### 1,234", "so \\boxed{\\frac{1}{2}}", 0, 1e-7, ["7"], None, math.nan, "#### "]
    assert [answers.gold_answer(cell) for cell in cells] == ["1,234", "\\frac{1}{2}", "0", "0.0000001", "7", "", "", ""]


def test_the_calculator_parses_and_never_runs():
    def ask(text):
        return calculator([{"role": "assistant", "content": text}], {})

    assert ask("<calc>12 * (30 + 4)</calc>") == [{"role": "user", "content": "Result: 408"}]
    assert all(ask(f"<calc>{text}</calc>")[0]["content"].startswith("Error") for text in ("9**9**9", "exit()", "1/0"))
    assert ask("408") is None


@pytest.fixture
def score(model):
    """Score two episodes of three tokens, one with a text prompt and one with messages."""

    def run(*functions, weights=None):
        each = [Reward(f"f{i}", f, weights[i] if weights else 1.0) for i, f in enumerate(functions)]
        rewards = Rewards(each, Tokenizer(model()), max_tokens=16, columns=["Level"])
        prompts = [Prompt([0], "ask", {"Level": 1}), Prompt([0], [{"role": "user", "content": "ask"}], {})]
        episodes = [
            Episode(p, ids=[9, 10, 1], chosen=[True] * 3, turns=[{"role": "assistant", "content": "ab"}])
            for p in prompts
        ]
        rewards.score(episodes, step=3, steps=9)
        return episodes

    return run


def test_a_trl_function_gets_what_trl_gives(score):
    seen = {}

    def reward(**inputs):
        seen.update(inputs)
        inputs["log_metric"]("own", 0.5)
        inputs["log_extra"]("why", ["a", "b"])
        return np.ones(2, dtype=np.float32)

    first, _ = score(reward, lambda completions: torch.ones(2))
    assert seen["prompts"] == ["ask", [{"role": "user", "content": "ask"}]]
    assert seen["completions"] == ["ab", [{"role": "assistant", "content": "ab"}]]
    assert (seen["completion_ids"], seen["Level"], seen["level"]) == ([[9, 10, 1]] * 2, [1, None], [1, None])
    assert (seen["trainer_state"].global_step, first.scores["own"], first.notes, first.reward) == (
        2,
        0.5,
        {"why": "a"},
        2,
    )


def test_weights_token_rewards_and_missing_scores(score):
    first, second = score(
        lambda: [1, None], lambda: [[0.5, 0, 0.25], math.nan], lambda: [None, None], weights=[2, -1, 5]
    )
    assert (first.reward, first.token_rewards, first.scores["f1"]) == (1.25, [-0.5, 0, 1.75], 0.75)
    assert math.isnan(second.reward)


def test_async_functions_run_together(score):
    meeting = asyncio.Barrier(2)

    async def reward(completions, **_):
        await asyncio.wait_for(meeting.wait(), 10)  # passes only if the other is running too
        return [1.0, 2.0]

    for _ in range(2):
        assert [episode.reward for episode in score(reward, reward)] == [2, 4]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "f0 returned 1 values for 2"),
        (1.0, "f0 returned 1.0 for 2"),
        (None, "f0 returned None"),
        (["1", 1], "f0 returned '1' instead of a number"),
        ([1, -math.inf], "f0 returned -inf"),
        ([[1, 2], 1], "2 token rewards for a completion of 3"),
    ],
)
def test_wrong_results_name_the_reward(score, result, message):
    with pytest.raises(UserError, match=message):
        score(lambda: result)


def test_an_async_error_keeps_its_cause(score):
    async def reward():
        raise ConnectionError("no judge")

    with pytest.raises(UserCodeError, match="f0 raised ConnectionError: no judge") as caught:
        score(reward)
    assert caught.value.__cause__.__traceback__.tb_frame.f_code.co_name == "reward"


@pytest.mark.parametrize("pad", [1, None], ids=["pad is eos", "no pad"])
@pytest.mark.parametrize("labels", [1, 2])
def test_a_reward_model_scores_a_batch_as_it_scores_each_text(tmp_path, pad, labels):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**tiny_configs.ATTENTION | {"pad_token_id": pad}, num_labels=labels)
    classifier = transformers.LlamaForSequenceClassification(config).eval()
    classifier.save_pretrained(tmp_path)
    tokenizer = tiny.make_tokenizer("{% for m in messages %}{{ m.role[0] }}={{ m.content }}</s>{% endfor %}")
    tokenizer.save_pretrained(tmp_path)
    replies = ["a", "much longer than that", "", "mid"]
    inputs = [tokenizer(f"u=72?</s>a={reply}</s>", add_special_tokens=False, return_tensors="pt") for reply in replies]
    logits = torch.cat([classifier(input_ids=row["input_ids"]).logits for row in inputs])
    expected = logits[:, 0] if labels == 1 else logits.softmax(1)[:, 1]
    assert RewardModel(f"{tmp_path}{':label_1' * (labels - 1)}")(talks(*replies)) == pytest.approx(
        expected.tolist(), abs=1e-5
    )
    halved = RewardModel(f"{tmp_path}{':label_1' * (labels - 1)}", precision="bfloat16")
    assert halved.model.dtype == torch.bfloat16
    assert halved(talks(*replies)) == pytest.approx(expected.tolist(), abs=0.1)
    with pytest.raises(UserError, match="has the labels LABEL_0"):
        RewardModel(f"{tmp_path}:good")


def classifier(family, labels):
    torch.manual_seed(0)
    if family == "llama":
        config = transformers.LlamaConfig(**tiny_configs.ATTENTION | {"pad_token_id": 3}, num_labels=labels)
    else:
        sizes = {"vocab_size": len(tiny.VOCABULARY), "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
        config = transformers.DistilBertConfig(**sizes, initializer_range=1.0, num_labels=labels)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize(
    ("family", "labels", "wrap", "short", "cut"),
    [
        ("llama", 1, "<s> $A", "<s>72?c</s>", "<s>efghij</s>"),  # as TRL's RewardTrainer trains it
        ("llama", 1, "<s> $A </s>", "<s>72?c</s>", "<s>efghij</s>"),
        ("llama", 2, "<s> $A", "<s>72?c", "<s>defghij"),
        ("distilbert", 1, "<s> $A <s>", "<s>72?c<s>", "<s>efghij<s>"),  # its last token is not EOS
        ("distilbert", 2, "<s> $A <s>", "<s>72?c<s>", "<s>efghij<s>"),
    ],
)
def test_a_reward_model_without_a_template_reads_what_it_was_trained_on(tmp_path, family, labels, wrap, short, cut):
    judge, tokenizer = classifier(family, labels), tiny.make_tokenizer(None, wrap, model_max_length=8)
    judge.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rows = tokenizer([short, cut], add_special_tokens=False)["input_ids"]
    logits = torch.cat([judge(input_ids=torch.tensor([row])).logits for row in rows])
    expected = logits[:, 0] if labels == 1 else logits.softmax(1)[:, 1]
    scores = RewardModel(f"{tmp_path}{':1' * (labels - 1)}")(talks("c", "cdefghij"))
    assert scores == pytest.approx(expected.tolist(), abs=1e-5)


def test_an_adapter_with_its_own_head_is_refused_with_advice_that_works(model, tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(model(), num_labels=1, pad_token_id=3)
    options = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False)
    adapted, tokenizer = peft.get_peft_model(base, options).eval(), tiny.make_tokenizer(None)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="is an adapter.*merge_and_unload"):
        RewardModel(str(tmp_path / "adapter"))
    expected = adapted(input_ids=tokenizer("72?c</s>", return_tensors="pt")["input_ids"]).logits.item()
    for part in adapted.merge_and_unload(), tokenizer:
        part.save_pretrained(tmp_path / "merged")
    assert RewardModel(str(tmp_path / "merged"))(talks("c")) == pytest.approx([expected], abs=1e-4)


def test_a_language_model_is_no_reward_model(model):
    with pytest.raises(UserError, match="not a trained sequence classifier"):
        RewardModel(f"{model()}:1")(talks("a"))


def test_a_failure_within_a_group_is_unscored_and_a_function_may_leave_out_whole_groups(model):
    functions = [
        Reward("judge", lambda: [-2, None, None, None, None, None], 1.0),
        Reward("format", lambda: [1, 1, 1, 0, None, None], 1.0),
        Reward("metric", lambda: [None, 5, 5, None, 5, 5], 0.0),
    ]
    episodes = [Episode(Prompt([0]), (0, i // 2, i % 2), ids=[9], chosen=[True]) for i in range(6)]
    Rewards(functions, Tokenizer(model()), max_tokens=16).score(episodes)
    assert [e.reward for e in episodes] == pytest.approx([-1, math.nan, 1, 0, math.nan, math.nan], nan_ok=True)
    assert episodes[1].token_rewards == [0] and episodes[1].scores["format"] == 1


THOUGHTS = [
    ({"content": "<think>a joy</think>\n\ndull"}, "", "dull"),
    ({"content": "<reasoning>a joy</reasoning>dull"}, "", "dull"),
    ({"content": "dull", "reasoning_content": "a joy"}, "", "dull"),
    ({"content": "a joy</think>dull"}, "<think>\n", "dull"),
    ({"content": "<think>a joy"}, "", ""),
    ({"content": "a joy"}, "<think>\n", ""),
]


@pytest.mark.parametrize(
    "template", [None, "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}:{% endfor %}"]
)
def test_a_reward_model_reads_a_completion_without_its_reasoning(tmp_path, template):
    classifier("llama", 1).save_pretrained(tmp_path)
    tiny.make_tokenizer(template).save_pretrained(tmp_path)
    judge = RewardModel(str(tmp_path), continues=False)
    for fields, prompt_text, reply in THOUGHTS:
        (talk,) = talks("")
        assert judge([[talk[0], talk[1] | fields]], [prompt_text]) == judge(talks(reply)) != judge(talks("a joy"))


@pytest.mark.parametrize(
    ("policy", "pair", "text", "types"),
    [
        ("llama", "<s> $A </s> $B:1 </s>:1", "<s>72?</s>c</s>", [0, 0, 0, 0, 0, 1, 1]),
        ("t5", "<s> $A </s> $B:1 </s>:1", "<s>72?</s>c</s>", [0, 0, 0, 0, 0, 1, 1]),
        ("llama", "<s> $A $B </s>", "<s>72?\nc</s>", [0] * 7),
        ("base", "<s> $A </s> $B:1 </s>:1", "<s>72?c</s>", [0] * 6),
    ],
)
def test_only_a_base_models_completion_is_joined_to_its_prompt(model, tmp_path, policy, pair, text, types):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tiny.VOCABULARY), **sizes, initializer_range=1.0, num_labels=1)
    judge = transformers.BertForSequenceClassification(config).eval()
    tokenizer = tiny.make_tokenizer(None, model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", pair, [("<s>", 0), ("</s>", 1)])
    for part in judge, tokenizer:
        part.save_pretrained(tmp_path)
    own = Tokenizer(model(policy.replace("base", "llama")), chat_template=policy != "base")
    episode = Episode(Prompt([0], "72?"), ids=[9], chosen=[True], turns=talks("c")[0][1:])
    Rewards(load_rewards([f"model:{tmp_path}"], [], own), own, max_tokens=9).score([episode])
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    assert episode.reward == pytest.approx(judge(ids, token_type_ids=torch.tensor([types])).logits.item(), abs=1e-5)
