"""Check that a fork is implemented consistently: `python -m benchmark.check mine.py [its flags]`.

It trains a tiny model for four steps in several ways that must give the same run, and compares the completions, the
gradients and the updates. It brings its own model, data, reward and sizes, and keeps your other flags.
It exits with 1 if a property fails, and lists the lines of your own that never ran.
It cannot tell whether the loss is the one that you meant.
"""

import argparse
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from textwrap import fill, indent
from typing import Any

import transformers
from torch import Tensor

from benchmark.lib.command import flags, launch
from benchmark.lib.scripts import describe, find, own_files, own_lines
from benchmark.lib.trials import HELD_OUT, PATIENCE, STEPS, Step, Trial, rows_file, task_flags, trial, write_task
from common.console import say
from common.errors import require
from common.flags import spelled

Steps = dict[int, Step]
# Relative to the norm of a whole gradient or update. Rounding gives about 1e-6 in the first gradient. Adam amplifies
# that, to at most 5e-5 in a later gradient and 1e-3 in an update, over our scripts and forks.
FIRST_TOLERANCE, GRADIENT_TOLERANCE, UPDATE_TOLERANCE = 2e-5, 3e-4, 2e-2
CAUSES = {
    "finite": """A std or a length of 0 in a division, the log of 0, the NaN that is an unscored completion's reward,
        or the NaN that `log_probs` and `read` give to skipped completions: use nanmean and nanquantile. A gradient of 0
        comes from `detach`, `no_grad` or an empty mask. Look in `prepare` and the loss.""",
    "micro-batches": """The loss sees one micro-batch, so a mean, std, quantile, sort or count there is over that
        micro-batch alone. Compute it in `prepare`, pass it through `tokens`, and end each term of the loss with
        `(weight * term).sum()`.""",
    "ddp": """If micro-batches fail too, fix that first. Otherwise look in `update` for a term that lacks the factor
        `ranks.world_size()`, or that calls `policy` in the place of `model`. In `rollout`, `mine` is one rank's share.
        torch's generator is in another state on each rank, so seed your own from the step.""",
    "fsdp": """If DDP fails too, fix that first. Under FSDP a weight is a DTensor, of which each rank holds a shard.
        Read it with `ranks.whole`. All ranks must call a model equally often. Some optimizers cannot use shards.""",
    "clipping": """If another property fails too, fix that first. Otherwise the gradient is clipped before it is whole:
        in a micro-batch, or on one rank's shard. Clip it once, in `optimizer_step`.""",
    "evaluation": """`evaluate` calls `rollout` or `prepare` too. So choose the prompts, and change any state, in
        `main`. After a change to a function's arguments, change the call in `evaluate`.""",
    "fast-path": """If micro-batches fail too, fix that first. On the fast path, a hook inside the model sees one packed
        row in training and one token a row in sampling. Look for code that assumes [batch, length].""",
    "resume": """State that is not in the checkpoint: a global, a running mean, a buffer or a random generator. Pass it
        to `run.start` in a dataclass or a module, or compute it from `step`.""",
    "skipping": """A term that needs no advantage, such as an entropy bonus, misses the skipped completions. A statistic
        over `useful` or a micro-batch misses them too. Set SKIP_ZERO_ADVANTAGE = False.""",
    "same-as": """The flags given do not turn your change off, or your fork has changed a default. Compare the two
        files with `diff`.""",
}

PARSER = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False)
PARSER.add_argument("script", help="your fork, followed by its flags")
PARSER.add_argument("--same-as", metavar="SCRIPT", help="also check that these flags make it equal to this script")
PARSER.add_argument("--only", nargs="+", choices=CAUSES, default=[], help="check only these properties, and finite")


class Failure(Exception):
    """What was seen."""


def require_close(what: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    if ours.shape != theirs.shape:
        raise Failure("The optimizer has other weights.")
    gap = float((ours - theirs).norm()) / max(float(ours.norm()), float(theirs.norm()), 1e-30)
    if not gap <= tolerance:
        norms = f"Its norm is {ours.norm():.4g}, against {theirs.norm():.4g}."
        raise Failure(f"The {what} differs by {100 * gap:.3g}%. {norms}")


def compare(run: Steps, baseline: Steps) -> None:
    """Adam and clipping hide a wrong scale in the weights, so the gradients come first."""
    for number, known in baseline.items():
        step = run.get(number, Step())
        if step.completions != known.completions:
            raise Failure(f"Step {number} trains on other completions.")
        if len(step.gradients) != len(known.gradients):
            raise Failure(f"Step {number} makes {len(step.gradients)} updates, and not {len(known.gradients)}.")
        for i, pair in enumerate(zip(step.gradients, known.gradients, strict=True)):
            is_first = (number, i) == (1, 0)
            require_close(f"gradient of step {number}", *pair, FIRST_TOLERANCE if is_first else GRADIENT_TOLERANCE)
            require_close(f"update of step {number}", step.updates[i], known.updates[i], UPDATE_TOLERANCE)


def known_to(words: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    """The words of those flags that have these names."""
    keep = False
    for word in words:
        if flag := re.match(r"--([\w-]+)", word):
            name = flag[1].replace("-", "_")
            keep = name in names or name.removeprefix("no_") in names
        if keep:
            yield word


class Check:
    """The properties of one script under some flags. `folder` is an empty one to work in."""

    def __init__(self, script: str, words: Sequence[str], folder: Path, same_as: str | None = None) -> None:
        self.script, self.words, self.folder, self.same_as = find(script), [*words], folder, same_as and find(same_as)
        self.folders = (folder / f"run-{number}" for number in count())
        self.own = describe(self.script, [*words, *flags(output_dir=next(self.folders))])
        self.failed: dict[str, str] = {}  # what was seen of each property that failed
        self.lines_run: set[tuple[str, int]] = set()
        write_task(folder)

    def replaced(self) -> list[str]:
        """The flags that the user gave, and that the check sets to something else."""
        return [
            spelled(name)
            for name, value in task_flags(self.folder, self.own.flags).items()
            if [*known_to(self.words, [name])] and value != self.own.flags[name]
        ]

    def untried(self) -> list[str]:
        return [
            f"{Path(file).name}:{number}  {line.strip()}"
            for file in own_files(self.script)
            for number, line in own_lines(file).items()
            if (file, number) not in self.lines_run
        ]

    def steps(self, words: list[str], **options: Any) -> Steps:
        return self.run(words, **options).steps

    def run(self, words: list[str], **options: Any) -> Trial:
        ended = trial(words, **options)
        if ended.returncode is None:
            raise Failure(f"The run had not ended after {PATIENCE} seconds. Do all ranks make the same calls?")
        if ended.returncode:
            raise Failure("The run failed:\n" + "\n".join(ended.stderr.strip().splitlines()[-12:]))
        if words[0] == self.script:
            self.lines_run |= ended.value.lines
        return ended.value

    def command(self, **changes: Any) -> list[str]:
        missing = changes.keys() - self.own.flags.keys()
        require(not missing, f"{self.script} has no flag {', '.join(missing)}, which the check needs.")
        values = task_flags(self.folder, self.own.flags) | {"output_dir": next(self.folders)} | changes
        return [self.script, *self.words, *flags(**values)]

    @cached_property
    def baseline(self) -> Steps:
        return self.steps(self.command())

    def is_finite(self) -> None:
        for number, step in self.baseline.items():
            if step.skipped or not all(gradient.isfinite().all() for gradient in step.gradients):
                raise Failure(f"The gradient of step {number} is not finite.")
        if not any(gradient.any() for step in self.baseline.values() for gradient in step.gradients):
            raise Failure("Every gradient is 0.")

    def is_same(self, ranks: int | None = None, skip_zeros: bool = True, **changes: Any) -> None:
        compare(self.steps(self.command(**changes), ranks=ranks, skip_zeros=skip_zeros), self.baseline)

    def clips_once(self) -> None:
        norms = [float(gradient.norm()) for step in self.baseline.values() for gradient in step.gradients]
        limit = min(filter(None, norms), default=1) / 10  # so that a micro-batch's gradient is above it too
        whole = self.steps(self.command(max_grad_norm=limit))
        parallel = "ddp" if "fsdp" in self.failed else "fsdp"
        compare(
            self.steps(self.command(max_grad_norm=limit, micro_batch_tokens=100, parallel=parallel), ranks=2), whole
        )

    def evaluates(self) -> None:
        found = self.run(self.command(eval_dataset=self.folder / f"held-out-{rows_file(self.own.flags)}", eval_every=1))
        for step in range(STEPS + 1):
            if (scored := found.evaluated.get(step, 0)) != HELD_OUT:
                raise Failure(f"The evaluation at step {step} scored {scored} of the {HELD_OUT} held-out prompts.")
        compare(found.steps, self.baseline)

    def resumes(self) -> None:
        words = self.command(resume=True)
        # As late as possible, so that more state has changed. gpo.py finishes the step that the signal arrives in.
        first = self.steps(words, stop_after=STEPS - 1 if "reward" in self.own.flags else STEPS - 2)
        if STEPS in first:
            raise Failure("The run did not stop on SIGTERM. Does `main` still call `run.stop_if_asked`?")
        compare(first | self.steps(words), self.baseline)

    def is_same_as(self, parent: str) -> None:
        names = [*describe(parent, flags(output_dir=next(self.folders))).flags]
        compare(self.baseline, self.steps([parent, *known_to(self.command()[1:], names)]))

    def properties(self) -> dict[str, tuple[str, Callable[[], None]]]:
        """By the names of CAUSES. Each raises Failure."""
        found: dict[str, tuple[str, Callable[[], None]]] = {
            "finite": ("the gradient is finite and not zero", self.is_finite),
            "micro-batches": ("the same with small micro-batches", partial(self.is_same, micro_batch_tokens=100)),
            "ddp": ("the same on two ranks, under DDP", partial(self.is_same, ranks=2)),
            "fsdp": ("the same on two ranks, under FSDP", partial(self.is_same, ranks=2, parallel="fsdp")),
            "clipping": ("the same when split, with a clipped gradient", self.clips_once),
            "evaluation": ("the same with evaluations, which score every held-out prompt", self.evaluates),
            "fast-path": ("the same with --no-fast-path", partial(self.is_same, fast_path=False)),
            "resume": ("the same across a stop and a resume", self.resumes),
        }
        if self.own.skips and "reward" in self.own.flags:  # gpo.py drops such groups, which changes the data's order
            found["skipping"] = ("the same when no completion is skipped", partial(self.is_same, skip_zeros=False))
        if self.same_as:
            found["same-as"] = (f"the same as {Path(self.same_as).name}", partial(self.is_same_as, self.same_as))
        return found

    def failures(self, *names: str) -> dict[str, str]:
        """Print a line for each property, or for those named. Returns what was seen of those that fail."""
        failed = self.failed
        for name, (text, test) in self.properties().items():
            if names and name not in names:
                continue
            if "finite" in failed:
                say(f"-     {text}: not checked")
                continue
            try:
                test()
                say(f"ok    {text}")
            except Failure as failure:
                failed[name] = str(failure)
                crashed = name == "finite" and "baseline" not in vars(self)  # then the traceback says more
                cause = "" if crashed else "\n" + fill(" ".join(f"Usual cause: {CAUSES[name]}".split()), 100)
                say(f"FAIL  {text}\n" + indent(f"{failure}{cause}", " " * 6))
        return failed


def main(args: argparse.Namespace) -> None:
    transformers.logging.disable_progress_bar()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # two ranks would need two GPUs, and a GPU rounds differently in each run
    with tempfile.TemporaryDirectory(prefix="plainrl-check-") as folder:
        check = Check(args.script, args.flags, Path(folder), args.same_as)
        missing = {*args.only} - check.properties().keys()
        require(not missing, f"--only {', '.join(missing)} does not apply to this script with these flags.")
        say(f"Checking {args.script}, with a tiny model and the check's own data, reward and sizes.")
        if replaced := check.replaced():
            say(f"It replaces your {', '.join(replaced)}.")
        # Without a finite gradient no update is made, and any two runs would be the same.
        if check.failures(*(["finite", *args.only] if args.only else [])):
            raise SystemExit(1)
        if untried := check.untried():
            say("NOT TRIED: these lines of yours never ran. Pass flags that reach them within four steps.")
            say(indent("\n".join(untried), " " * 6))


if __name__ == "__main__":
    chosen, rest = PARSER.parse_known_args()
    launch(main, argparse.Namespace(**vars(chosen), flags=rest))
