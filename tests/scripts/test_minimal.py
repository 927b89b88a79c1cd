"""The two one-file examples stand alone, sample from the model's own distribution, and train as the full scripts do."""

import ast
import copy
import importlib
import inspect
import json
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same_gradient
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

import ppo
from benchmark.lab.runs import metrics, train
from examples import minimal_grpo, minimal_ppo, toy

MINIMAL = {"grpo": minimal_grpo, "ppo": minimal_ppo}
both = pytest.mark.parametrize("script", MINIMAL)


def gradients_of(run):
    """The gradient of every optimizer step that `run` takes, by each weight's place in the optimizer."""
    steps = []

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        steps.append({i: weight.grad.clone() for i, weight in enumerate(weights)})

    with register_optimizer_step_pre_hook(record):
        run()
    return steps


def share_value_head(monkeypatch):
    """Its first weights are random, so give the small script those of the full one."""
    heads, full, small = [], ppo.ActorCritic.__init__, minimal_ppo.ActorCritic.__init__

    def remember(self, *args):
        full(self, *args)
        heads.append(copy.deepcopy(self.value_head.state_dict()))

    def restore(self, *args):
        small(self, *args)
        self.value_head.load_state_dict(heads.pop())

    monkeypatch.setattr(ppo.ActorCritic, "__init__", remember)
    monkeypatch.setattr(minimal_ppo.ActorCritic, "__init__", restore)


@both
def test_the_gradient_is_the_full_scripts(small, monkeypatch, script):
    """Both `main`s run two steps of two epochs. The small one is handed the episodes that the full one sampled."""
    full, minimal = importlib.import_module(script), MINIMAL[script]
    shared = {"steps": 2, "epochs": 2, "kl_coef": 0.3, "learning_rate": 3e-3}
    shared |= {"gamma": 0.9, "gae_lambda": 0.8, "value_clip": 0.05} if script == "ppo" else {"group_size": 3}
    flags = small(script, **shared, temperature=1.0, max_grad_norm=1.0, save_every=0)
    flags |= {"normalize_values": False, "warmup_steps": 0} if script == "ppo" else {}
    rollouts, rollout = [], full.rollout
    monkeypatch.setattr(full, "rollout", lambda *args, **more: rollouts.append(rollout(*args, **more)) or rollouts[-1])
    share_value_head(monkeypatch)
    expected = gradients_of(lambda: train(script, **flags))

    # The run must use the padding, the KL term and every clip, or it would say nothing about them.
    last = metrics(flags["output_dir"])[-1]
    assert abs(last["kl"]) > 1e-3 and last["clip_fraction"] > 0 and last.get("value_clip_fraction", 1) > 0
    assert len({len(e.ids) for e in rollouts[-1]}) > 1 and len({len(e.prompt.ids) for e in rollouts[-1]}) > 1

    prompts = (list(e.prompt.ids) for episodes in rollouts for e in episodes)
    completions = ([e.ids for e in episodes] for episodes in rollouts)
    rewards = (e.reward for episodes in rollouts for e in episodes)
    for name, stored in {"encode": prompts, "sample": completions, "reward": rewards}.items():
        monkeypatch.setattr(minimal, name, lambda *_, stored=stored: next(stored))
    prompts_per_step = len(rollouts[0]) // shared.get("group_size", 1)
    args = minimal.Args(model=flags["model"], prompts_per_step=prompts_per_step, **shared)
    actual = gradients_of(lambda: minimal.main(args))

    assert len(actual) == len(expected) == 4
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_gradient(ours, theirs, tolerance=1e-3)


@pytest.mark.parametrize("name", ["llama", "gpt2"])  # GPT-2's positions are absolute, so it notices a shift
def test_the_token_loop_agrees_with_a_forward_pass_without_a_cache(model, monkeypatch, name):
    policy = AutoModelForCausalLM.from_pretrained(model(name)).eval()
    prompts, eos = [[11, 12, 13, 14, 15], [16], [0, 17, 18]], 2
    # The draws are scripted: one row ends at once, one later, and one reaches the limit.
    script = torch.tensor([[eos, 20, eos, 21, 22], [23, 0, eos, 24, 25], [26, 27, 28, 29, 30]])
    seen, widths = [], []
    monkeypatch.setattr(torch, "multinomial", lambda p, _: seen.append(p) or script[:, len(seen) - 1, None])
    with policy.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1])):
        completions = minimal_grpo.sample(policy, prompts, eos, max_new_tokens=4)

    assert completions == [[eos], [23, 0, eos], [26, 27, 28, 29]]
    assert widths == [5, 1, 1, 1]  # the cache stands in for all earlier tokens
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        for t in range(len(completion)):
            logits = policy(torch.tensor([prompt + completion[:t]]), use_cache=False).logits[0, -1]
            torch.testing.assert_close(seen[t][row].log(), logits.log_softmax(dim=0), rtol=0, atol=1e-4)

    seen.clear()
    assert minimal_grpo.sample(policy, prompts, eos=-1, max_new_tokens=5) == script.tolist()
    seen.clear()
    script[2, 1] = eos
    minimal_grpo.sample(policy, prompts, eos, max_new_tokens=5)
    assert len(seen) == 3  # it stops once every row has ended


@pytest.mark.parametrize("name", ["load_rows", "encode", "pad", "sample", "reward"])
def test_the_two_files_share_their_rollout(name):
    assert inspect.getsource(getattr(minimal_grpo, name)) == inspect.getsource(getattr(minimal_ppo, name))


@pytest.mark.parametrize(
    ("text", "answer", "finished", "score"),
    [
        ("7 + 5 = 12.", "12", True, 1),
        ("7 + 5 = 12", "12", False, 0),
        ("112", "12", True, 0),
        ("-12", "12", True, 0),
        ("12 or 13", "12", True, 0),
        ("", "12", True, 0),
        ("3.5", "5", True, 0),
        ("It is 3.5.", "3.5", True, 1),
        ("0110odd", "odd", True, 1),
        ("0110even", "odd", True, 0),
    ],
)
def test_the_reward(text, answer, finished, score):
    assert minimal_grpo.reward(text, answer, finished) == score


@both
@pytest.mark.parametrize("source", ["arithmetic", "file"])
def test_a_run_prints_a_line_for_each_step(model, data, capsys, script, source):
    dataset = Path(data["text"]) if source == "file" else None
    MINIMAL[script].main(MINIMAL[script].Args(model=model(), dataset=dataset, steps=2, prompts_per_step=2))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert len(lines) == 2
    assert all(("add " if dataset else "What is ") in line and "kl    nan" not in line for line in lines)


@pytest.mark.parametrize(("script", "most_lines"), [("grpo", 185), ("ppo", 225)])
def test_a_file_is_short_and_imports_nothing_of_ours(script, most_lines):
    source = inspect.getsource(MINIMAL[script])
    assert len(source.splitlines()) <= most_lines
    nodes = list(ast.walk(ast.parse(source)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"torch", "transformers", "tyro"}


@pytest.fixture(scope="module")
def says_seven(tmp_path_factory):
    """A model that ends its turn with another token than its tokenizer's EOS, and would then go on."""
    folder, tokenizer = tmp_path_factory.mktemp("seven"), toy.make_tokenizer(["7", "?"], "{{ messages[-1].content }}")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    toy.pretrain(folder, tokenizer, lambda: [("?", False), ("7<turn>" + "?" * 12, True)], 40)
    settings = {"eos_token_id": tokenizer.convert_tokens_to_ids([toy.END, "<turn>"])}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return str(folder)


@both
def test_a_numeric_answer_and_a_turn_token_are_paid_from_a_file_with_a_bom(says_seven, tmp_path, capsys, script):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "?", "answer": 7}\n\n', "utf-8-sig")
    MINIMAL[script].main(MINIMAL[script].Args(model=says_seven, dataset=tmp_path / "rows.jsonl", steps=1))
    assert float(capsys.readouterr().out.partition("step   1  reward")[2].split()[0]) > 0.8


def test_what_could_only_fail_is_refused(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "?", "answer": "New York"}')
    with pytest.raises(SystemExit, match="can never accept the answer 'New York'"):
        minimal_grpo.load_rows(tmp_path / "rows.jsonl")
    with pytest.raises(SystemExit, match="--group-size must be at least 2"):
        minimal_grpo.main(minimal_grpo.Args(group_size=1))
