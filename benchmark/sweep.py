"""Run scripts x flag values x seeds on this machine. Flags that are not listed here go to every script.

    python -m benchmark.sweep grpo.py mine.py --vary learning-rate 1e-5 3e-5 --seeds 0 1 2 --model MODEL --steps 100

The same command goes on after an interruption, from each run's last checkpoint. A run's folder has a hash of its code,
flags and files in its name. So a change to any of them makes new runs, and the earlier ones stay.
"""

import argparse
import json
import re
import shlex
from functools import partial
from itertools import product
from pathlib import Path

import torch

from benchmark.lib.command import launch
from benchmark.lib.files import PLACE, read_config
from benchmark.lib.scripts import describe, find
from benchmark.lib.sweep import Job, sweep
from common.errors import require
from common.run.code import digest, file_hashes
from common.run.record import CODE_FLAGS, PATH_FLAGS, is_code, specs

FINISHED = ".finished"  # in the folder of a run that needs no resume
OWN_FLAGS = ("--seed", "--output-dir", "--resume")

PARSER = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False)
PARSER.add_argument("scripts", nargs="+", metavar="SCRIPT")
PARSER.add_argument(
    "--vary",
    nargs="+",
    action="append",
    default=[],
    metavar=("FLAG", "VALUE"),
    help="a flag without its dashes, and its values; a switch takes true and false; repeat it for a grid",
)
PARSER.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="SEED", help="by default 0 1 2")
PARSER.add_argument("--output-dir", type=Path, default=Path("runs/sweep"), help="holds the runs; by default runs/sweep")
PARSER.add_argument("--workers", type=int, default=1, help="runs at a time; they share the cores, and any GPU")
PARSER.add_argument("--nproc-per-node", type=int, default=1, help="ranks for each run")


def as_words(flag: str, value: str) -> list[str]:
    if value.lower() in ("true", "false"):
        return [f"--{flag}" if value.lower() == "true" else f"--no-{flag}"]
    return [f"--{flag}={value}"]


def identity(script: str, *words: str) -> str:
    """A hash of all that decides a run, except its seed. The script refuses bad flags here."""
    run = describe(script, [*words])
    flags = {name: value for name, value in run.flags.items() if name not in ("seed", "output_dir", "config")}
    named = [(name, spec) for name in PATH_FLAGS for spec in specs(flags, name) if not is_code(name, spec)]
    paths = [spec.split(":")[1] if name in CODE_FLAGS and ":" in spec else spec for name, spec in named]
    files = [file_hashes(Path(path).expanduser()) for path in paths]
    return digest(json.dumps([flags, run.versions, files], sort_keys=True).encode())[:8]


def require_unchanged(words: list[str], planned: str) -> None:
    require(identity(*words) == planned, f"{words[0]} or a file that it uses changed during the sweep. Run it again.")


def plan(args: argparse.Namespace) -> list[Job]:
    """All arms get their first seed before any gets its second."""
    grid = [[(flag.replace("_", "-"), value) for value in values] for flag, *values in args.vary]
    threads = max(torch.get_num_threads() // args.workers, 1)
    launcher = ["python"]
    if args.nproc_per_node > 1:
        launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node"]
        launcher.append(str(args.nproc_per_node))
    arms = {}
    for script, setting in product(map(find, args.scripts), product(*grid)):
        words = [script, *args.flags, *(word for flag, value in setting for word in as_words(flag, value))]
        label = "_".join([Path(script).stem, *(f"{flag}={value[-30:]}" for flag, value in setting)])
        arms[Path(script).stem, identity(*words)] = re.sub(r"[^\w.=+-]", "-", label)[:200], words
    jobs = []
    for seed, ((_, unique), (name, words)) in product(dict.fromkeys(args.seeds), arms.items()):
        folder = args.output_dir / f"{name}_{unique}_seed={seed}"
        command = shlex.join([*launcher, *words, "--seed", str(seed), "--output-dir", str(folder), "--resume"])
        jobs.append(Job(folder.name, [command], folder, threads, before=partial(require_unchanged, words, unique)))
    return jobs


def main(args: argparse.Namespace) -> None:
    require(args.workers > 0 and args.nproc_per_node > 0, "--workers and --nproc-per-node must be at least 1.")
    require(all(values for _, *values in args.vary), "--vary takes a flag and its values, as in --vary epochs 1 2.")
    typed = {word.partition("=")[0] for word in args.flags} | {f"--{flag}" for flag, *_ in args.vary}
    require(typed.isdisjoint(OWN_FLAGS), f"The sweep sets {', '.join(OWN_FLAGS)} for each run. Use --seeds.")
    jobs = plan(args)
    for job in jobs:
        changed = (job.folder / "config.json").exists() and read_config(job.folder).get("earlier")
        require(not changed, f"{job.folder} was resumed with other flags or files. Move it out of the sweep's folder.")
    missing = [job for job in jobs if not (job.folder / FINISHED).exists()]
    print(f"{len(missing)} of {len(jobs)} runs to make. Each logs to {args.output_dir}/RUN/command-0.log.", flush=True)
    arms = len(jobs) // len({*args.seeds})
    for number, job in enumerate(jobs):
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / PLACE).write_text(str(number % arms))
    for job, _ in sweep(missing, args.workers):
        (job.folder / FINISHED).touch()
    print(f"To compare them: python -m benchmark.plot {shlex.quote(str(args.output_dir))}/*")


def parse(words: list[str] | None = None) -> argparse.Namespace:
    args, flags = PARSER.parse_known_args(words)
    args.flags = [word for word in flags if word != "--"]
    return args


if __name__ == "__main__":
    launch(main, parse())
