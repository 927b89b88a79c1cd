"""Score a run's starting model and its exports: `python -m benchmark.evaluate --output-dir RUN [flags of grpo.py]`.

The task and the evaluation are the run's own, except where a flag overrides them. The run's script is not used, so
forks, gpo.py and TRL are all scored in one way, with the same random numbers. The metrics go to RUN/evaluation.jsonl.
"""

import copy
import json
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import grpo
from benchmark.lib.files import Row, journal, read_config, replacing, require_free, write_jsonl
from common import Meter, launch, ranks
from common.console import say
from common.errors import require
from common.models.loader import Source
from common.policy import Policy, Settings
from common.run.checkpoints import step_folders
from common.run.code import file_hashes
from common.run.folder import final_step
from common.run.record import (
    CODE_FLAGS,
    Config,
    check_fingerprints,
    edited_data,
    model_fingerprints,
    seen_from_here,
    specs,
)
from common.run.samples import finite
from common.task import Task

# These flags default to the run's. gpo.py samples nothing, and its --max-new-tokens means something else.
SHARED = """model prompt system_prompt chat_template chat_template_kwargs processor_options max_prompt_tokens dataset
    eval_dataset holdout eval_prompts seed precision load_in_4bit lora_rank"""
ONLINE = """answer_column reward reward_weights conversational tools env max_turns max_new_tokens stop temperature
    top_k top_p eval_samples eval_greedy eval_temperature eval_max_new_tokens"""
# These decide the training prompts.
PROMPTS = """prompt system_prompt chat_template chat_template_kwargs processor_options answer_column holdout
    max_prompt_tokens max_new_tokens eval_max_new_tokens"""
REFUSED = "Cannot evaluate"
OTHER_DATA = "So --holdout may choose prompts that were trained on. Put the data back, or pass --eval-dataset."


@dataclass(kw_only=True)
class Args(grpo.Args):
    """Score a run's starting model, as step 0, and its exports. The flags default to those of the run."""

    judge: str | None = None  # a model with the same tokenizer, whose perplexity measures fluency
    also_greedy: bool = False  # also log the reward of the greedy completions, as eval/greedy_reward


def from_run(config: Config) -> Config:
    names = f"directory {SHARED} {ONLINE if 'reward' in config else ''}".split()
    return {name: config[name] for name in names if name in config}


def score(policy: Policy, reference: Policy | None, judge: Policy | None, task: Task, args: Args) -> Row:
    meter = Meter()
    episodes = grpo.rollout(policy, task, task.held_out, args.for_evaluation(), Meter(), step=0)
    meter.describe(episodes, held_out=True)
    tokens = sum(episode.length for episode in episodes)
    meter.set({"eval/entropy": sum(sum(episode.entropies) for episode in episodes) / tokens})
    if reference:
        logp = sum(sum(episode.sampler_logps) for episode in episodes)
        meter.set({"eval/reply_kl": (logp - reference.log_probs(episodes).double().sum()) / len(episodes)})
    if judge:
        pairs = [pair for episode in episodes for pair in pairwise(episode.text.split())]  # repetition fools perplexity
        meter.set({"eval/perplexity": (-judge.log_probs(episodes).mean()).exp()})
        meter.set({"eval/distinct_pairs": len(set(pairs)) / max(len(pairs), 1)})
    if args.also_greedy:
        greedy = replace(args, eval_greedy=True, eval_samples=1).for_evaluation()
        episodes = grpo.rollout(policy, task, task.held_out, greedy, Meter(), step=0)
        other = Meter()
        other.describe(episodes, held_out=True)
        meter.set({"eval/greedy_reward": other.values["eval/reward/mean"]})
    return meter.values


def exports(folder: Path, config: Config) -> dict[int, Path]:
    found = step_folders(folder / "models")
    if (step := final_step(folder, config.get("steps"))) is not None:
        found[step] = folder / "model"
    elif (folder / "model").is_dir():
        say(f"Leaving out {folder / 'model'}: it does not record its step, and the run has gone on since.")
    require(found, f"{folder} has no export in model/ or models/. Finish the run, or train with --export-every.")
    return dict(sorted(found.items()))


def load_export(task: Task, settings: Settings, folder: Path) -> Policy:
    """A whole model, or an adapter with its own rank, alpha and targets. TRL's exports have no tokenizer."""
    tokenizer = copy.copy(task.tokenizer)
    if (folder / "tokenizer_config.json").exists():
        tokenizer.sibling(str(folder))  # refuses other tokens than those of --model
    tokenizer.source = source = Source(str(folder), tokenizer.source.trust_remote_code)
    rank = source.adapter["r"] if source.adapter else 0
    four_bit = settings.load_in_4bit and bool(rank)
    return Policy(tokenizer, replace(settings, lora_rank=rank, lora_alpha=None, lora_targets=(), load_in_4bit=four_bit))


def check_holdout(args: Args, config: Config, task: Task, started: datetime) -> None:
    """--holdout chooses among the training prompts. If they are not the run's, it may choose ones that it saw."""
    if "reward" not in config:  # gpo.py's fingerprint is of its groups, so only its files can be compared
        same = args.holdout <= config.get("holdout", args.holdout) and not edited_data(config, args.dataset)
        require(same, f"{REFUSED}: --dataset or --holdout is not what the run had. {OTHER_DATA}")
        return
    own = replace(args, **{name: config[name] for name in PROMPTS.split() if name in config})
    trained = task if own == args else grpo.make_task(replace(own, steps=0), started)
    seen = {prompt.id for prompt in trained.train} & {
        prompt.id for prompt in task.held_out if prompt.held_out == "holdout"
    }
    require(not seen, f"{REFUSED}: with these flags, --holdout chooses {len(seen):,} prompts that were trained on.")
    if check_fingerprints(config, {"dataset": trained.fingerprint}, REFUSED, OTHER_DATA) == "unknown":
        say(f"Warning: an earlier release read other rows from this data. {OTHER_DATA}")


def departures(args: Args, config: Config) -> Row:
    """The flags and files that are not the run's own, so that benchmark.plot does not pool different scores."""
    ours, own = json.loads(json.dumps(asdict(args))), seen_from_here(config)
    flags = {name: ours[name] for name in f"{SHARED} {ONLINE} reference judge".split() if ours[name] != own.get(name)}
    names = [spec.rpartition(":")[0] for flag in CODE_FLAGS for spec in specs(ours, flag)] + ours["eval_dataset"]
    hashes = {name: file_hashes(Path(name))[0] for name in names if Path(name).is_file()}
    return {"flags": flags, "files": {x: h for x, h in hashes.items() if h not in config.get("versions", {}).values()}}


def main(args: Args) -> None:
    require(args.output_dir, "Pass the run's folder as --output-dir.")
    folder = Path(args.output_dir or "").expanduser()
    has_task = args.dataset != Args.dataset or args.eval_dataset
    config = read_config(folder) if (folder / "config.json").exists() or not has_task else {}
    if [*args.eval_dataset] != seen_from_here(config).get("eval_dataset", []) and args.holdout == config.get("holdout"):
        args = replace(args, holdout=0)  # or the score would mix the new data with the run's own held-out prompts
    models = {0: Path(args.model)} | exports(folder, config)
    rows_file, flags_file = folder / "evaluation.jsonl", folder / "evaluation.json"
    require_free(flags_file, *([rows_file] if flags_file.exists() else []))
    list(journal(rows_file))  # earlier releases wrote only this file, so it is ours if it has a run's metrics
    started = datetime.fromisoformat(config["started"]) if "started" in config else datetime.now()
    task = grpo.make_task(replace(args, steps=0), started)
    require(task.held_out, "There is nothing to evaluate on. Pass --eval-dataset.")
    if args.holdout:
        check_holdout(args, config, task, started)
    settings = replace(grpo.make_settings(args, task, grpo.fast_path(args)), sharded=False)
    policy = Policy(task.tokenizer, settings).to(ranks.device())
    check_fingerprints(config, model_fingerprints(policy), REFUSED)
    sources = map(task.tokenizer.sibling, (args.reference, args.judge))
    reference, judge = (policy.frozen(source).to(ranks.device()) if source else None for source in sources)
    rows = []
    for step, model in models.items():
        if step:
            del policy  # before the next one takes its room
            policy = load_export(task, settings, model).to(ranks.device())
        rows.append({"step": step} | score(policy, reference, judge, task, args))
        shown = {name: x for name, x in sorted(rows[-1].items()) if name.endswith(("/mean", "/stderr"))}
        say(f"Step {step}: " + ", ".join(f"{name.removeprefix('eval/')} {x:.3f}" for name, x in shown.items()))
    if ranks.rank() == 0:
        rows_file.unlink(missing_ok=True)  # it may be a link
        with replacing(rows_file):
            write_jsonl(rows_file, ({name: finite(x) for name, x in row.items()} for row in rows))
        with replacing(flags_file):
            flags_file.write_text(json.dumps(departures(args, config), indent=2))
    say(f"All the metrics are in {rows_file}")


if __name__ == "__main__":
    launch(main, Args, from_run)
