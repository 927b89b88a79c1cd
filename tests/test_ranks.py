"""The same run for any token budget and any number of real processes, under DDP and FSDP."""

import shutil
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from processes import on_ranks
from support import SCRIPTS, assert_naive_gradient, assert_same_gradient, assert_same_run, function, load_policy
from torch.distributed.fsdp import fully_shard

import common
import grpo
from benchmark.check import Check
from benchmark.lab import naive
from benchmark.lab.runs import gradient, metrics, rollouts, tensors, train, weights
from benchmark.lib import tiny
from common import Meter
from common.run import checkpoints

KINDS = {"text": {}, "turns": {"turns": True}, "t5": {"name": "t5"}, "images": {"name": "qwen2_vl"}}
MODES = ["ddp", "fsdp"]
# name: (ranks, script, options)
NAIVE = {
    # Each script and each kind of episode meets both modes on two ranks. The pairings differ between the modes.
    **{
        f"2-{mode}-{script}-{kind}": (2, script, KINDS[kind] | {"parallel": mode, "micro_batch_tokens": 80})
        for mode, kinds in {"ddp": "t5 turns text images", "fsdp": "images t5 text turns"}.items()
        for script, kind in zip(SCRIPTS, kinds.split(), strict=True)
    },
    **{
        f"{ranks}-{mode}-{script}": (ranks, script, {"parallel": mode, "micro_batch_tokens": 40 * ranks})
        for ranks, mode, script in [(1, "ddp", "rloo"), (1, "fsdp", "ppo"), (3, "ddp", "gpo"), (3, "fsdp", "rloo")]
    },
    **{
        f"2-{mode}-{label}": (2, script, options | {"parallel": mode})
        for mode in MODES
        for label, script, options in [
            ("lora", "grpo", {"lora_rank": 2, "activation_checkpointing": True}),
            ("hydra", "ppo", {"train_layers": 1, "value_layers": 1}),
            ("one-rank-has-an-image", "grpo", {"name": "idefics3", "prompts_per_step": 2, "seed": 1}),
        ]
    },
    "2-fsdp-value-layers": (2, "ppo", {"parallel": "fsdp", "value_layers": 1, "activation_checkpointing": True}),
    "2-fsdp-gpt2": (2, "rloo", {"parallel": "fsdp", "name": "gpt2"}),
    "2-offload": (2, "grpo", {"parallel": "fsdp", "cpu_offload": True}),
    "2-replicas-of-one-shard": (2, "grpo", {"parallel": "fsdp", "shard_size": 1}),
    **{
        f"3-{mode}-idle-ranks": (3, "grpo", {"parallel": mode, "prompts_per_step": 1, "group_size": 2})
        for mode in MODES
    },
}
RESUMED = [("ppo", "fsdp"), ("gpo", "ddp")]  # PPO carries all that GRPO and RLOO do
CARRIED = {"ppo": {"kl_target": 0.01, "kl_horizon": 30, "scale_rewards": "running", "epochs": 2, "minibatches": 2}}


pytestmark = pytest.mark.slow


def copy_two_steps(run, folder):
    """What a run of four steps would have left, had it been killed in the third."""
    if common.ranks.rank() == 0:
        shutil.copytree(run, folder, ignore=shutil.ignore_patterns("step-00000[34]", "model"))
    common.ranks.barrier()


@pytest.fixture(scope="module")
def runs(small, data, tmp_path_factory):
    """Every run of this file, made in one launch for each number of ranks."""
    plans, named = {3: [], 2: [], 1: []}, {}

    def add(label, ranks, script, flags):
        plans[ranks].append(partial(train, script, **flags))
        named[label] = flags

    held_out = {"eval_dataset": data["text"], "eval_prompts": 2}
    for label, (ranks, script, options) in NAIVE.items():
        add(label, ranks, script, small(script, **options, **held_out))
    for script, mode in RESUMED:
        options = {"parallel": mode, "steps": 4, "prompts_per_step": 3, **CARRIED.get(script, {})}
        whole = small(script, **options)
        add(f"whole-{script}-{mode}", 3, script, whole)
        other = "fsdp" if mode == "ddp" else "ddp"
        for label, ranks, change in ("broken", 3, {}), ("moved", 2, {"parallel": other}):
            flags = small(script, **options | change, resume=True)
            plans[ranks].append(partial(copy_two_steps, whole["output_dir"], flags["output_dir"]))
            add(f"{label}-{script}-{mode}", ranks, script, flags)
    halved = tiny.build("llama", tmp_path_factory.mktemp("halved"), dtype=torch.bfloat16)
    for mode in MODES:
        options = {"parallel": mode, "mask_truncated": True, "max_new_tokens": 1, "top_k": 1, "loss_type": "dapo"}
        add(f"masked-{mode}", 2, "grpo", small("grpo", **options))
        add(f"bfloat16-{mode}", 2, "ppo", small("ppo", parallel=mode, precision="bfloat16", prompts_per_step=2))
        add(f"halved-{mode}", 2, "rloo", small("rloo", parallel=mode, model=halved))
    options = {"dynamic_sampling_rounds": 2, "reward": function("sometimes_constant"), "prompts_per_step": 3}
    for ranks in (1, 2):
        add(f"qlora-{ranks}", ranks, "ppo", small("ppo", lora_rank=2, load_in_4bit=True, value_layers=1))
        add(f"dynamic-{ranks}", ranks, "grpo", small("grpo", **options))
    for ranks, plan in plans.items():
        on_ranks(ranks, *plan)
    return named


@pytest.fixture(scope="module")
def alone(small, data):
    """The run in one plain process that several splits over ranks must equal."""
    held_out = {"eval_dataset": data["text"], "eval_prompts": 2}
    return cache(lambda script, **options: train(script, **small(script, **options, **held_out)))


@pytest.mark.parametrize("label", NAIVE)
def test_ranks_change_neither_samples_nor_gradient(runs, alone, label):
    _, script, options = NAIVE[label]
    folder = runs[label]["output_dir"]
    assert_naive_gradient(script, runs[label])
    own = {k: v for k, v in options.items() if k not in ("parallel", "micro_batch_tokens", "cpu_offload", "shard_size")}
    single = alone(script, **own)
    assert_same_gradient(gradient(folder, 1), gradient(single, 1))
    for ours, theirs in zip(metrics(folder)[:2], metrics(single)[:2], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)
    if script != "gpo":
        assert rollouts(folder, 1) == rollouts(single, 1)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_passes_the_check_for_forks(tmp_path, script):
    reused = [] if script == "gpo" else ["--epochs", "2", "--minibatches", "2", "--sample-rows", "20"]
    assert not Check(f"{script}.py", [*reused, "--kl-coef", "0" if script == "grpo" else "0.1"], tmp_path).failures()


@pytest.mark.parametrize(("script", "mode"), RESUMED)
def test_resume_on_three_ranks_is_exact(runs, script, mode):
    assert_same_run(runs[f"broken-{script}-{mode}"]["output_dir"], runs[f"whole-{script}-{mode}"]["output_dir"], 4)


@pytest.mark.parametrize(("script", "mode"), RESUMED)
def test_resume_on_other_ranks_and_in_the_other_mode(runs, script, mode):
    moved, whole = (runs[f"{kind}-{script}-{mode}"]["output_dir"] for kind in ("moved", "whole"))
    assert_same_gradient(weights(moved, 4), weights(whole, 4))
    assert metrics(moved)[-1] == pytest.approx(metrics(whole)[-1], rel=2e-2, abs=1e-4)
    if script == "ppo":
        assert len({row["kl_coef"] for row in metrics(moved)}) == 4


@pytest.mark.parametrize(("script", "kind"), [*zip(SCRIPTS, KINDS, strict=True), ("ppo", "text"), ("gpo", "turns")])
def test_resume_is_exact(small, script, kind):
    options = (
        KINDS[kind]
        | CARRIED.get(script, {})
        | {"steps": 4, "prompts_per_step": 3, "lr_schedule": "cosine", "warmup_steps": 1}
    )
    whole = train(script, **small(script, **options))
    flags = small(script, **options, resume=True)
    copy_two_steps(whole, flags["output_dir"])
    assert_same_run(train(script, **flags), whole, 4)


@pytest.mark.parametrize("mode", MODES)
def test_export_is_tied_and_has_the_trained_weights(runs, mode):
    folder = Path(runs[f"2-{mode}-ppo-text"]["output_dir"])
    exported = naive.load(folder / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    trained = {name.removeprefix("model."): w for name, w in weights(folder, 2).items() if name.startswith("model.")}
    torch.testing.assert_close(dict(exported.named_parameters()), trained, rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES)
def test_every_completion_masked(runs, mode):
    for row in metrics(runs[f"masked-{mode}"]["output_dir"]):
        assert (row["truncated"], row["grad_norm"], row["loss"], row["kl"]) == (1, 0, 0, 0)
        assert None not in row.values()


@pytest.mark.parametrize("mode", MODES)
def test_bfloat16_compute_keeps_float32_state(runs, mode):
    folder = runs[f"bfloat16-{mode}"]["output_dir"]
    assert {value.dtype for value in tensors(folder, 2).values()} == {torch.float32}
    first = metrics(folder)[0]
    assert 1e-4 < first["sampler_gap"] < 0.2
    assert first["ratio"] == pytest.approx(1, abs=1e-3)
    assert abs(first["kl"]) < 1e-3


def test_dynamic_sampling_replaces_constant_groups(runs):
    one, two = (rollouts(runs[f"dynamic-{ranks}"]["output_dir"]) for ranks in (1, 2))
    assert one == two
    assert len(one) == 6
    assert all(len(set(row["rewards"])) > 1 for row in one)
    assert any(
        row["reward/unfiltered_mean"] < row["reward/mean"] - 0.01 for row in metrics(runs["dynamic-1"]["output_dir"])
    )


def test_qlora_on_two_ranks(runs):
    assert_same_gradient(*(gradient(runs[f"qlora-{ranks}"]["output_dir"], 1) for ranks in (1, 2)))


@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_in_bfloat16_is_its_own_exact_reference(runs, mode):
    flags = runs[f"halved-{mode}"]
    assert metrics(flags["output_dir"])[0]["kl"] == 0
    assert_naive_gradient("rloo", flags)


def ddp_holds_one_copy_of_the_gradients(folder):
    policy, args = load_policy(folder, longest=20), grpo.Args()
    model, optimizer = grpo.wrap(policy, [], args), torch.optim.SGD(policy.parameters())
    for step in (1, 2):
        with model.no_sync():
            model(*policy.micro_batches([]))[0].sum().backward()
        assert len({weight.grad.untyped_storage().data_ptr() for weight in policy.parameters()}) == 1  # the bucket
        model(*policy.micro_batches([]))[0].sum().backward()
        grpo.optimizer_step(policy, optimizer, args, Meter(), step)


def replicated_shards_wait_as_long_as_the_world():
    groups = common.ranks.mesh(shard_size=1).get_all_groups()
    assert [group.size() for group in groups] == [2, 1]
    assert {group._get_backend(torch.device("cpu")).options._timeout for group in groups} == {common.ranks.TIMEOUT}


def another_optimizer_resumes_in_shards(root):
    def run(steps, resume=False):
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(4, 5), mesh=common.ranks.mesh())
        optimizer = torch.optim.NAdam(model.parameters())
        if resume:
            checkpoints.load(root / "step-000002", model, optimizer)
        for _ in range(steps):
            model(torch.arange(4.0)).exp().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    checkpoints.save(root, *run(2), {"step": 2}, keep=1)
    assert torch.equal(run(2, resume=True)[0].weight.full_tensor(), run(4)[0].weight.full_tensor())


def test_what_only_the_ranks_can_see(model, tmp_path):
    """These assert inside the processes."""
    checks = [
        partial(ddp_holds_one_copy_of_the_gradients, model()),
        partial(another_optimizer_resumes_in_shards, tmp_path),
    ]
    on_ranks(2, *checks, replicated_shards_wait_as_long_as_the_world)
