"""Replay our completions into TRL's trainers, and compare the final weights: `python -m benchmark.lockstep`."""

import contextlib
import io
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import tyro
from safetensors.torch import load_file
from trl.trainer.utils import permute_sequence_dict

import grpo
from benchmark import trl_peer
from benchmark.lab.recipes import write_recipe
from benchmark.lab.runs import metrics, rollouts, train
from benchmark.lab.store import Results, StoreFlags, publish
from benchmark.lib import tiny, workloads
from benchmark.lib.command import flags
from benchmark.lib.files import Row, write_jsonl

TOLERANCE = 1e-3  # rounding gives less, and every known difference gives more
UPDATES = 8
PAPER, KL, REUSE = {"loss_type": "grpo"}, {"kl_coef": 0.1}, {"epochs": 2}
NO_CLIP = {"max_grad_norm": 0.0}  # clipping the gradient would hide what a loss is divided by
SAME: list[tuple[str, Row]] = [
    ("grpo", NO_CLIP),
    ("grpo", KL | {"temperature": 0.7}),
    ("grpo", {"clip_high": 0.28} | KL | REUSE),
    ("grpo", PAPER),
    ("grpo", PAPER | KL | REUSE),
    ("grpo", PAPER | {"minibatches": 2}),
    ("grpo", PAPER | {"lr_schedule": "linear", "mask_truncated": True}),
    ("grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"} | NO_CLIP),
    ("grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"} | KL | REUSE),
    ("grpo", {"loss_type": "gspo"} | KL),
    ("grpo", {"loss_type": "gspo", "clip_low": 3e-4, "clip_high": 4e-4} | REUSE),
    ("grpo", {"loss_type": "cispo", "scale_rewards": "batch", "cispo_cap": 1.2} | REUSE | NO_CLIP),
    ("rloo", {"kl_coef": 0.0} | NO_CLIP),
    ("rloo", KL),
    ("rloo", KL | REUSE),
    ("rloo", KL | {"minibatches": 2, "normalize_advantages": True}),
    ("rloo", KL | {"model": "gpt2"}),
]
# Forks of grpo.py from examples/recipes: their flags, and the settings that give TRL the same method.
RECIPES: dict[str, tuple[Row, Row]] = {
    "two-sided-clip": ({"delta": 1.21} | REUSE, {"delta": 1.21}),
    "gdpo": (
        {"reward_weights": [1.0, 0.5]} | NO_CLIP,
        {"reward_weights": [1.0, 0.5], "multi_objective_aggregation": "normalize_then_sum"},
    ),
}
# Our flags, and the settings in which TRL keeps its own way. The two that start with `own_` are not TRL's names.
DIFFERENT: dict[str, tuple[str, Row, Row]] = {
    "Decay of the learning rate": ("grpo", {"lr_schedule": "linear"} | REUSE, {}),
    "Warm-up": ("grpo", {"warmup_steps": 3}, {}),
    "Clip range": ("grpo", {"clip_low": 0.1} | REUSE, {"epsilon_high": None}),
    "RLOO's KL weight": ("rloo", {}, {"beta": 0.05}),
    "Order of minibatches": ("grpo", PAPER | {"minibatches": 2}, {"own_order": True}),
    "Token count of a minibatch": ("grpo", {"minibatches": 2} | NO_CLIP, {}),
    "Dropout": ("grpo", {}, {"model_init_kwargs": {"dtype": torch.float32, "attention_dropout": 0.1}}),
    "Precision": ("grpo", {}, {"bf16": True}),
    "Weight decay": ("grpo", {"weight_decay": 0.1}, {}),
    "KL term": ("grpo", KL, {"use_bias_correction_kl": True}),
    "Positions of padded prompts": ("rloo", KL | {"model": "gpt2"}, {"own_positions": True}),
}


def compare(
    script: str, options: Row, recipe: str = "", own_order: bool = False, own_positions: bool = False, **theirs: object
) -> Row:
    """`gap` is the distance between the two final weights, over the distance that ours have moved."""
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        folder = Path(scratch)
        steps = UPDATES // (options.get("epochs", 1) * options.get("minibatches", 1))
        rewards = [workloads.varied, workloads.largest_id][: len(options.get("reward_weights", [1]))]
        values = options | dict(
            model=tiny.build(options.get("model", "llama"), folder / "start", attention_dropout=0.0),
            dataset=(write_jsonl(folder / "rows.jsonl", [{"prompt": f"say {7**i}"} for i in range(12)]),),
            reward=tuple(f"{workloads.__file__}:{reward.__name__}" for reward in rewards),
            steps=steps,
            prompts_per_step=4,
            group_size=4,
            max_new_tokens=10,
            learning_rate=1e-3,
        )
        if recipe:
            write_recipe(recipe, folder / f"{recipe}.py")
        with patch.object(sys, "path", [scratch, *sys.path]), patch.object(sys, "dont_write_bytecode", True):
            ours = train(
                recipe or script, **values, precision="float32", save_rollouts=True, output_dir=f"{folder}/ours"
            )
        sys.modules.pop(recipe, None)  # its file is about to be deleted

        shared = {name: value for name, value in values.items() if name in trl_peer.TRANSLATED[script]}
        args = trl_peer.flags_of(script)(
            **shared, micro_batch=4, pass_positions=not own_positions, output_dir=f"{folder}/trl"
        )
        recorder = trl_peer.Recorder(script, args)
        trainer = trl_peer.group_trainer(
            script, args, recorder, rewards, **{"bf16": False, "disable_tqdm": True} | theirs
        )

        def replay(*_: object) -> object:
            ids = [ids for group in rollouts(ours, recorder.step + 1) for ids in group["completion_ids"]]
            return (ids, None, None) if script == "grpo" else ids

        def our_order(batch: Row) -> Row:
            order = [i for minibatch in grpo.minibatches(args, recorder.step + 1) for i in minibatch]
            return permute_sequence_dict(batch, torch.tensor(order[: len(batch["completion_ids"])]))

        trainer._generate_single_turn = replay
        shuffle = patch(f"trl.trainer.{script}_trainer.shuffle_sequence_dict", our_order)
        with contextlib.nullcontext() if own_order else shuffle:
            trainer.train()

        models = [load_file(path / "model.safetensors") for path in (folder / "start", ours / "model")]
        # GPT-2's key bias has a true gradient of 0, so Adam turns its rounding errors into steps.
        keys = [key for key in models[0] if not key.endswith("c_attn.bias")]
        models.append(trainer.model.state_dict())
        start, end, peer = (torch.cat([model[key].cpu().flatten() for key in keys]) for model in models)
        clipped = max(row["clip_fraction"] for row in metrics(ours))
        return {"gap": float((end - peer).norm() / (end - start).norm()), "clipped": clipped}


def main(args: StoreFlags) -> None:
    results = Results(args.results, "lockstep", args.reprint)
    same = {}
    for script, options in SAME:
        name = " ".join([f"{script}.py", *flags(**options)])
        same[name] = results.get(name, options, partial(compare, script, options))
    for recipe, (options, theirs) in RECIPES.items():
        name = " ".join([f"{recipe}.diff", *flags(**options)])
        same[name] = results.get(name, options, partial(compare, "grpo", options, recipe, **theirs))
    rows = [[f"`{name}`", f"{run['clipped']:.0%}", f"{run['gap']:.0e}"] for name, run in same.items()]
    publish(args.results, "lockstep", ["Command", "Clipped, at most", "Gap"], rows)
    rows = []
    for cause, (script, options, theirs) in DIFFERENT.items():
        run = results.get(cause, options, partial(compare, script, options, **theirs))
        rows.append([cause, "`" + " ".join([f"{script}.py", *flags(**options)]) + "`", f"{run['gap']:.2g}"])
    publish(args.results, "lockstep-differences", ["TRL keeps its own", "Command", "Gap"], rows)
    if apart := [name for name, run in same.items() if not run["gap"] < TOLERANCE]:
        sys.exit(f"The weights differ from TRL's by more than {TOLERANCE} of the update in: {'; '.join(apart)}")


if __name__ == "__main__":
    main(tyro.cli(StoreFlags))
