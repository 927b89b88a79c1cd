"""Two steps of each script on a tiny model: the gradient, the sampler's gap, a resume, the export, and no fallback.

In bfloat16, the gradient must be within 5% of the naive one, and `sampler_gap` under 0.02. A resumed step must match,
and the export must equal the checkpoint. No expert or reward model may multiply in float32.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import SkipTest
from unittest.mock import patch

import torch
import transformers

from benchmark.gpu.stage import EXPECT_TRITON, REHEARSAL, as_a_rank, best_precision, skip_without
from benchmark.gpu.watch import Operations, relative_error
from benchmark.lab import naive
from benchmark.lab.measure import free_port
from benchmark.lab.runs import gradient, metrics, train, weights
from benchmark.lib import tiny, tiny_configs, workloads
from benchmark.lib.files import Row, write_jsonl
from common import ranks
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Prompt
from common.errors import require
from common.fast import attention
from common.fast.engine import Engine
from common.fast.path import FastPath
from common.kernels import logprobs
from common.kernels.trial import Trial
from common.policy import Policy, Settings
from common.rewards.reward_model import RewardModel
from common.run.lifecycle import Run

# Heads that FlexAttention takes, and weights of a size at which bfloat16 rounds as it does in real models.
SHAPE: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.05}
LIMITS = {
    "bfloat16": {"gradient_error": 0.05, "sampler_gap": 0.02, "resume_error": 0.1},
    "float32": {"gradient_error": 1e-3, "sampler_gap": 1e-4, "resume_error": 0.01},
}


def _flags(script: str, folder: Path, kind: str = "qwen3", prompts: int = 5, **more: Any) -> Row:
    replies = {"completions": ["123", "no", "so 7"], "rewards": [1.0, 0.0, 0.4]}
    rows = [{"prompt": f"add {i}+{'1+' * (4 + i % 5)}2="} | replies for i in range(prompts)]
    flags = {
        "model": tiny.build(kind, folder / "start", **SHAPE),
        "dataset": write_jsonl(folder / "rows.jsonl", rows),
        "output_dir": str(folder / "run"),
        "precision": best_precision(),
        "steps": 2,
        "prompts_per_step": prompts,
        "kl_coef": 0.02 if script == "gpo" else 0.3,  # GPO's own term is small, and the KL's must not hide it
        "learning_rate": 1e-3,
        "max_grad_norm": 0.0,
        "save_every": 1,
    }
    if script != "gpo":
        flags |= {"reward": f"{workloads.__file__}:varied", "save_rollouts": True}
        flags |= {"group_size": 3, "max_new_tokens": 4, "temperature": 0.8, "epochs": 1}
    return flags | more


@contextmanager
def no_fallback(flags: Row) -> Iterator[None]:
    """Require that the run uses each kernel that the flags promise, and that none of them fails its trial."""
    policies: list[Policy] = []
    start, flex = Run.start, Trial(attention.FLEX.fallback)

    def noting_start(run: Run, policy: Policy, *rest: Any, **carried: Any) -> int:
        policies.append(policy)
        return start(run, policy, *rest, **carried)

    with patch.object(Run, "start", noting_start), patch.object(attention, "FLEX", flex):
        yield
    (policy,) = policies
    require(policy.fast == flags.get("fast_path", True), "the model fell back to the padded path")
    trials = {"FlexAttention": flex} if policy.fast else {}
    if EXPECT_TRITON:
        kernel = logprobs.tile_functions("cuda", policy.dtype, False)[0]
        require(kernel is not logprobs.tile_stats, "the run fell back from the log-probabilities' kernels")
        if isinstance(policy.sampler, Engine) and "max_new_tokens" in flags:
            trials |= {"the sampler's kernels": policy.sampler.kernels, "its CUDA graph": policy.sampler.graphs}
    for name, trial in trials.items():
        require(trial.passing and any(ranks.gather([bool(trial.checked)])), f"the run fell back from {name}")


def _train_and_resume(script: str, flags: Row) -> None:
    """Make two steps, and the second one again in a copy of the run."""
    with no_fallback(flags):
        folder = train(script, **flags)
    if ranks.rank() == 0:
        shutil.copytree(folder, folder.with_name("resumed"), ignore=shutil.ignore_patterns("step-000002", "model"))
    ranks.barrier()
    train(script, **flags | {"output_dir": str(folder.with_name("resumed")), "resume": True})


def _exported(flags: Row) -> dict[str, torch.Tensor]:
    folder = Path(flags["output_dir"], "model")
    if flags.get("lora_rank"):
        import peft

        model = peft.PeftModel.from_pretrained(naive.load(flags["model"]), folder, torch_device="cpu").get_base_model()
    else:
        model = naive.load(folder)
    return dict(model.named_parameters(prefix="model"))


def _verify(script: str, flags: Row, figures: dict[str, Any]) -> None:
    folder = Path(flags["output_dir"])
    applied, expected = gradient(folder, 2), naive.second_gradient(script, flags)
    figures["gradient_error"] = relative_error(map(applied.__getitem__, expected), expected.values())
    if script != "gpo":
        figures["sampler_gap"] = max(row["sampler_gap"] for row in metrics(folder))
    first, second, again = weights(folder, 1), weights(folder, 2), weights(folder.with_name("resumed"), 2)
    figures["resume_error"] = relative_error(*([w[name] - first[name] for name in first] for w in (again, second)))
    for name, limit in LIMITS[flags["precision"]].items():
        require(figures.get(name, 0) <= limit, f"{name} is over {limit}")
    exported = _exported(flags)
    same = all(torch.equal(exported[name], weight) for name, weight in second.items() if name.startswith("model."))
    require(same, "the export differs from the last checkpoint")


def one_rank(script: str, folder: Path, figures: dict[str, Any], **options: Any) -> None:
    if "lora_rank" in options and not find_spec("peft"):
        raise SkipTest("needs the peft extra")
    flags = _flags(script, folder, **options)
    _train_and_resume(script, flags)
    _verify(script, flags, figures)


def reward_model(folder: Path, figures: dict[str, Any]) -> None:
    skip_without("bfloat16")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**tiny_configs.ATTENTION, num_labels=1)
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder / "judge")
    tiny.make_tokenizer().save_pretrained(folder / "judge")
    operations, score = Operations(), RewardModel._score

    def watched(model: RewardModel, rows: list[Any]) -> list[float]:
        with operations:
            return score(model, rows)

    with patch.object(RewardModel, "_score", watched):
        one_rank("grpo", folder, figures, reward=f"model:{folder / 'judge'}")
    require(operations.product_types == {torch.bfloat16}, f"it multiplies in {operations.product_types}")


def experts(folder: Path, figures: dict[str, Any]) -> None:
    """Only the type of the products: rounding sends some tokens to other experts than the naive pass does."""
    skip_without("bfloat16")
    tokenizer = Tokenizer(tiny.build("mixtral", folder, **SHAPE))
    policy = Policy(tokenizer, Settings(fast_path=FastPath(), longest=30, precision="bfloat16"))
    reference = policy.frozen(tokenizer.source).to(ranks.device())
    episodes = [Episode(Prompt(range(9, 20)), ids=[20, 21], chosen=[True, True])]
    (batch,) = policy.to(ranks.device()).micro_batches(episodes)
    with Operations() as operations:
        logp = policy(batch)[0]
        logp.sum().backward()
        gap = (logp - reference.log_probs(episodes)).abs().max().item()
    require(operations.product_types == {torch.bfloat16}, f"it multiplies in {operations.product_types}")
    require(gap < 1e-3, f"a frozen copy's log-probabilities differ by {gap}")


def _rank_main(rank: int, count: int, port: int, plans: list[Row]) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ |= {name: str(value) for name, value in place.items()}
    torch.set_num_threads(1)
    with as_a_rank():
        total = torch.ones(1, device=ranks.device())
        torch.distributed.all_reduce(total)  # a run on one rank makes no such call
        require(total.item() == count, "an all-reduce gave the wrong sum")
        for flags in plans:
            _train_and_resume("grpo", flags)


def every_gpu(folder: Path, figures: dict[str, Any]) -> None:
    count = figures["ranks"] = 2 if REHEARSAL else torch.cuda.device_count()
    modes: dict[str, Row] = {"ddp": {}, "fsdp": {"parallel": "fsdp"}} if count > 1 else {}
    if count == 1:
        figures["ran"] = "only an all-reduce, since DDP needs two GPUs"
    if count % 2 == 0:
        modes["replicated"] = {"parallel": "fsdp", "shard_size": count // 2}
    plans = [_flags("grpo", folder / name, prompts=5 * count, **options) for name, options in modes.items()]
    torch.multiprocessing.spawn(_rank_main, (count, free_port(), plans), count)
    for flags in plans:
        own: dict[str, float] = {}
        try:
            _verify("grpo", flags, own)
        finally:
            figures |= {name: max(value, figures.get(name, 0)) for name, value in own.items()}


CHECKS: dict[str, Callable[..., None]] = {
    **{f"{script}.py": partial(one_rank, script) for script in ("grpo", "rloo", "ppo", "gpo")},
    "LoRA": partial(one_rank, "grpo", lora_rank=4, activation_checkpointing=True),
    "FSDP": partial(one_rank, "ppo", parallel="fsdp"),
    "offloading": partial(one_rank, "grpo", parallel="fsdp", cpu_offload=True),
    "refilled rows": partial(one_rank, "grpo", sample_rows=4, top_p=0.9),
    "padded path": partial(one_rank, "grpo", fast_path=False),
    "reward model": reward_model,
    "experts": experts,
    "NCCL": every_gpu,
    # Last, since each compiles more.
    "float32": partial(one_rank, "grpo", precision="float32"),
    "compiled": partial(one_rank, "grpo", compile=True),
}
