"""Put a fork beside the exact optimum and our stored runs: `python -m benchmark.frontier mine.py [its flags]`.

It trains on three seeds, with the model, task, adapter, KL weight and number of completions of the stored runs.
A fork of gpo.py gets those completions from the starting model. An interrupted command keeps the seeds that ended.
"""

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path

from benchmark.lab import frontier as report
from benchmark.lab import pages
from benchmark.lab.experiments import EXPERIMENTS, FRONTIER_RATES, frontier
from benchmark.lab.reruns import make_missing
from benchmark.lab.store import Results, publish
from benchmark.lib.charts import Line, draw
from benchmark.lib.command import launch
from benchmark.lib.files import require_free
from benchmark.lib.scripts import describe, find
from common.errors import require
from common.run.code import digest

# These would make it another problem, or give it another number of completions.
FIXED = """model dataset reward reward-weights max-new-tokens temperature top-k top-p stop prompt reference steps
    prompts-per-step group-size dynamic-sampling-rounds seed output-dir"""

PARSER = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False)
PARSER.add_argument("script", help="your fork, followed by its flags")
PARSER.add_argument("--results", type=Path, default=Path("runs/frontier"), help="for the runs, the plot and the table")
PARSER.add_argument("--workers", type=int, default=2, help="runs at a time, with one thread each")


def main(args: argparse.Namespace) -> None:
    script, folder = Path(find(args.script)).resolve(), args.results.resolve()
    fixed = {word.partition("=")[0].replace("_", "-") for word in args.flags} & {f"--{x}" for x in FIXED.split()}
    require(not fixed, f"Every run on the frontier has the same {', '.join(sorted(fixed))}. Leave that out.")
    require(args.workers > 0, "--workers must be at least 1.")
    require_free(folder / "frontier.png", folder / "frontier.md")

    own = describe(str(script), args.flags)
    offline = "reward" not in own.flags
    words = ["--learning-rate", FRONTIER_RATES["dpo" if offline else "rloo"], *args.flags]
    program, flags = (shlex.join(x).replace("$", "$$") for x in ([str(script)], words))
    arm = "fork-" + digest(json.dumps([own.versions, words]).encode())[:8]  # so that an edit makes new runs
    experiment = replace(EXPERIMENTS["frontier"], arms={arm: frontier(program, flags, offline=offline)})
    results = Results(folder, "frontier")
    make_missing(experiment, [arm], experiment.seeds, results, folder, args.workers)

    start, *stored = pages.stored_lines("frontier")
    lines = [*stored, Line("Yours", results.curves(arm, experiment.seeds), "red")]
    draw([report.panel(start, lines)], folder / "frontier.png")
    publish(folder, "frontier", *report.table(start, lines))
    print(f"The plot is {folder / 'frontier.png'}")


if __name__ == "__main__":
    chosen, rest = PARSER.parse_known_args()
    launch(main, argparse.Namespace(**vars(chosen), flags=rest))
