"""benchmark.check catches the mistakes that people make in forks, and names the property that each breaks."""

import re
from argparse import Namespace

import processes  # noqa: F401, has the trials forked from the tests' server
import pytest
from support import ROOT, edited

from benchmark.check import Check, main
from common.errors import UserError

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs/forking.md").read_text()
FIRST_TRY, SECOND_TRY = re.findall(r"```diff\n(.*?)```", PAGE, re.S)[:2]
BACKWARD = "                (loss * ranks.world_size()).backward()"
BACKWARD += "  # DDP and FSDP average over ranks, and we want the sum\n"
BEGUN = "    mine = task.begin(new_episodes(prompts, args.group_size, seed=(args.seed, step, attempt)))\n"
PREPARED = "    experience = Experience(episodes, lengths, set(useful), tokens)\n"


def before(line, *added):
    margin = line[: len(line) - len(line.lstrip())]
    return "".join(f"+{margin}{text}\n" for text in added) + " " + line


# Each is a diff to grpo.py, the property that it must fail, and one that it must pass.
MISTAKES = {
    "a mean over the micro-batch": (
        "-    return (weight * loss).sum(), stats\n+    return loss.mean(), stats\n",
        "micro-batches",
        "resume",
    ),
    "only the scale depends on the ranks": (f"-{BACKWARD}+                loss.backward()\n", "ddp", "micro-batches"),
    "a small entropy bonus that misses constant groups": (
        before(BACKWARD, 'loss = loss - 0.001 * (inputs["weight"] * entropy).sum()'),
        "skipping",
        "micro-batches",
    ),
    "a running baseline in a global": (
        before("SKIP_ZERO_ADVANTAGE = True\n", "MEANS = []")
        + "@@\n"
        + before(PREPARED, "MEANS.append(float(rewards.nanmean()))", 'tokens["advantage"] /= sum(MEANS) / len(MEANS)'),
        "resume",
        "micro-batches",
    ),
    "tokens dropped by torch's generator": (
        before(PREPARED, 'tokens["advantage"] *= torch.rand(len(owner)) < 0.5'),
        "resume",
        "finite",
    ),
    "rewards centred on one rank's share": (
        before("        return ranks.gather(mine)\n", "top = max(len(e.prompt.ids) for e in mine)")
        + "@@\n"
        + before("        return ranks.gather(mine)\n", "for e in mine: e.reward *= e.length % top ** 0.5"),
        "ddp",
        "micro-batches",
    ),
    "a hook that takes a packed row for a batch": (
        before(
            "    model = wrap(policy, [reference, teacher], args)\n",
            "policy.layers[0].mlp.register_forward_hook(lambda _, x, y: y - 0.1 * y.mean(dim=1, keepdim=True))",
        ),
        "fast-path",
        "finite",
    ),
    "a penalty on one rank's shard of a weight": (
        before(
            "    rate = learning_rate(step, args)\n",
            "weight = policy.layers[0].mlp.up_proj.weight",
            "local = lambda x: x.to_local() if hasattr(x, 'to_local') else x",
            "local(weight.grad).div_(local(weight.grad).norm())",
        ),
        "fsdp",
        "ddp",
    ),
    "prompts chosen inside rollout": (
        before(BEGUN, "prompts = sorted(prompts, key=lambda prompt: len(prompt.ids))[: args.prompts_per_step]"),
        "evaluation",
        "finite",
    ),
    "state that an evaluation changes": (
        before("SKIP_ZERO_ADVANTAGE = True\n", "CALLS = []")
        + "@@\n"
        + before(BEGUN, "CALLS.append(0)", "attempt = len(CALLS)"),
        "evaluation",
        "finite",
    ),
    "a clip after each micro-batch": (
        before(
            '            meter.average(stats | {"sampler_gap": sampler_gap})\n',
            "nn.utils.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf)",
        ),
        "clipping",
        "micro-batches",
    ),
    "a mean with an unscored completion": (before(PREPARED, 'tokens["advantage"] /= rewards.mean()'), "finite", None),
    "a std of 0": (before(PREPARED, 'tokens["advantage"] /= tokens["advantage"] * 0'), "finite", None),
    "a detached log-probability": (
        "-    log_ratio = logp - old_logp\n+    log_ratio = 0 * logp\n",
        "finite",
        None,
    ),
}


def checker(folder, diff, *words, **options):
    (folder / "mine.py").write_text(edited("grpo", diff))
    return Check(str(folder / "mine.py"), words, folder, **options)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_fails_its_property_and_not_another(tmp_path, capsys, name):
    diff, broken, sound = MISTAKES[name]
    failures = checker(tmp_path, diff).failures(broken, sound)
    assert [*failures] == [broken] and "The run failed" not in failures[broken]
    assert "Usual cause" in capsys.readouterr().out


def test_the_worked_example_prints_what_the_page_shows_and_exits_with_1(tmp_path, capsys):
    checker(tmp_path, FIRST_TRY)
    with pytest.raises(SystemExit, match="1"):
        main(Namespace(script=f"{tmp_path}/mine.py", flags=[], same_as=None, only=["finite", "micro-batches", "ddp"]))
    shown = re.search(r"```text\n(.*?)\.\.\.\n```", PAGE, re.S)[1]
    assert re.sub(r"\d", "", shown) in re.sub(r"\d", "", capsys.readouterr().out)


def test_the_second_try_passes_and_is_grpo_only_when_it_keeps_every_token(tmp_path):
    assert [*checker(tmp_path, SECOND_TRY, same_as="grpo.py").failures()] == ["same-as"]
    (tmp_path / "again").mkdir()
    assert not checker(tmp_path / "again", SECOND_TRY, "--top-entropy=1", same_as="grpo.py").failures("same-as")


def test_a_fork_that_imports_its_parent_is_checked_under_a_whole_command_line(tmp_path):
    words = "--model big/model --dataset missing.csv --reward gone.py:f --steps 900 --teacher big/teacher --stop a"
    more = "--tools gone.py:tool --eval-dataset test.csv --parallel fsdp --minibatches 60 --warmup-steps 50 --track"
    check = Check(f"{ROOT}/benchmark/claims/forks/maxrl.py", f"{words} {more}".split(), tmp_path)
    assert not check.failures("finite", "skipping", "resume")


def test_a_crash_shows_its_traceback_and_a_bad_flag_is_refused(tmp_path, capsys):
    failures = checker(tmp_path, before(PREPARED, "tokens['nothing']")).failures()
    assert [*failures] == ["finite"] and "KeyError: 'nothing'" in failures["finite"]
    assert capsys.readouterr().out.count("not checked") == 8
    with pytest.raises(UserError, match="(?s)does not start.*--colour"):
        checker(tmp_path, "", "--colour", "red")


def test_an_evaluation_that_misses_a_new_argument_fails(tmp_path):
    text = edited("grpo", "").replace("attempt: int = 0", "attempt: int")
    (tmp_path / "mine.py").write_text(text.replace("step), args, meter, step)", "step), args, meter, step, 0)"))
    failures = Check(str(tmp_path / "mine.py"), [], tmp_path).failures("finite", "evaluation")
    assert [*failures] == ["evaluation"] and "'attempt'" in failures["evaluation"]


def test_it_names_the_lines_that_never_ran_and_the_flags_that_it_replaced(tmp_path, capsys):
    unused = before("SKIP_ZERO_ADVANTAGE = True\n", "def my_loss(logp):", '    """Unused."""', "    return -logp")
    late = before(BEGUN, "import warm_up", "warm_up.scale(step)", "if step > 50:", "    prompts = prompts[:1]")
    (tmp_path / "warm_up.py").write_text("def scale(step):\n    if step > 50:\n        return 1\n    return 0\n")
    checker(tmp_path, unused + "@@\n" + late)
    words = ["--steps=900", "--epochs", "2", "--no-fast-path", "--parallel", "ddp", "--reward", "answer"]
    main(Namespace(script=f"{tmp_path}/mine.py", flags=words, same_as=None, only=["finite"]))
    printed, _, untried = capsys.readouterr().out.partition("NOT TRIED")
    assert "replaces your --reward, --steps, --fast-path." in printed and printed.count("ok    ") == 1
    assert [line.split(maxsplit=1)[1] for line in untried.splitlines()[1:-1]] == [
        "prompts = prompts[:1]",
        "return -logp",
    ]
    assert untried.split()[-3:] == ["warm_up.py:3", "return", "1"]


def test_a_property_alone_does_not_pass_without_a_finite_gradient(tmp_path, capsys):
    checker(tmp_path, MISTAKES["a std of 0"][0])
    with pytest.raises(SystemExit, match="1"):
        main(Namespace(script=f"{tmp_path}/mine.py", flags=[], same_as=None, only=["micro-batches"]))
    assert "ok    " not in capsys.readouterr().out


def test_fine_tuning_must_also_evaluate_every_prompt(tmp_path):
    (tmp_path / "mine.py").write_text(edited("gpo", "").replace("for i in numbers]", "for i in numbers[:3]]"))
    failures = Check(str(tmp_path / "mine.py"), ["--loss-type", "sft"], tmp_path).failures("evaluation")
    assert "scored 3 of the 17" in failures["evaluation"]


@pytest.mark.parametrize("command", ["ppo.py", "gpo.py --loss-type sft"])
def test_the_scripts_that_have_no_recipe_pass(tmp_path, command):
    script, *words = command.split()
    assert not Check(str(ROOT / script), words, tmp_path).failures("finite", "clipping", "evaluation")
