"""Write a run as one HTML page, with its curves and completions: `python -m benchmark.view RUN`."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmark.lib.command import launch
from benchmark.lib.curves import read_curves
from benchmark.lib.files import Row, journal, read_config, replacing, require_free
from common.chat.messages import as_messages, with_system
from common.console import say
from common.errors import UserError, brief, require
from common.run.card import without_paths
from common.run.offline import is_offline
from common.run.samples import evenly, plain_turn

PARTS = Path(__file__).parent / "lib" / "viewer"
MOST_POINTS = 2000  # of a curve


@dataclass
class Args:
    run: tyro.conf.Positional[Path]
    output: Path | None = None  # by default RUN/view.html
    max_megabytes: float = 64  # of completions; a larger run is shown as a sample of its groups


def from_rollout(row: Row, held_out: bool) -> Row:
    """A group of rollouts.jsonl, in the form of sample_groups.jsonl. It has no gold answer, parts or advantages."""
    chosen = row.get("completion_masks") or [[1] * len(ids) for ids in row["completion_ids"]]
    episodes = [
        {"turns": [*map(plain_turn, as_messages(text, "assistant"))], "reward": reward, "finished": finished}
        | {"length": sum(mask)}
        for text, reward, finished, mask in zip(
            row["completions"], row["rewards"], row["finished"], chosen, strict=True
        )
    ]
    asked = [*map(plain_turn, with_system(as_messages(row["prompt"]), row.get("system")))]
    name = row.get("dataset", "held out") if held_out else None
    return {"step": row["step"], "held_out": name, "asked": asked, "episodes": episodes}


def stored_groups(run: Path) -> Iterator[Row]:
    """Steps from before there was a sample_groups.jsonl come from their saved rollouts, if they have any."""
    covered = set()
    for group in journal(run / "sample_groups.jsonl"):
        covered.add((group["step"], bool(group["held_out"])))
        yield group
    for name, held_out in ("rollouts.jsonl", False), ("eval_rollouts.jsonl", True):
        yield from (
            from_rollout(row, held_out) for row in journal(run / name) if (row["step"], held_out) not in covered
        )


def shown_groups(run: Path, max_bytes: float) -> tuple[list[Row], Row]:
    """The groups that fit, and how many completions are stored. The files are read twice, so they may be large."""
    size = completions = 0
    for group in stored_groups(run):
        size += len(json.dumps(group, ensure_ascii=False))
        completions += len(group["episodes"])
    every, seen, kept = max(math.ceil(size / max_bytes), 1), Counter[int | None](), []
    for group in stored_groups(run):
        series = group["step"] if group["held_out"] else None  # so that all evaluations keep the same prompts
        if seen[series] % every == 0:
            kept.append(group)
        seen[series] += 1
    return kept, {"stored": completions, "every": every}


def page(data: Row) -> str:
    """The data is JSON without a single `<`, so no text can end its element. The script only ever sets textContent."""
    parts = {name: (PARTS / f"view.{name}").read_text(encoding="utf-8") for name in ("css", "js")}
    parts["json"] = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"/\* (css|js|json) \*/", lambda mark: parts[mark[1]], (PARTS / "view.html").read_text("utf-8"))


def main(args: Args) -> None:
    require(args.max_megabytes > 0, "--max-megabytes must be above 0.")
    config, output = read_config(args.run), args.output or args.run / "view.html"
    require_free(output)
    try:
        groups, counts = shown_groups(args.run, args.max_megabytes * 1e6)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"The completions in {args.run} are not as a run writes them: {brief(repr(error))}") from None
    curves = {name: evenly(points, MOST_POINTS) for name, points in read_curves(args.run).items() if name != "step"}
    data = {"name": args.run.resolve().name, "config": json.dumps(without_paths(config), indent=2, ensure_ascii=False)}
    counts["offline"] = is_offline(config)
    with replacing(output):
        text = page(data | {"script": config["script"], "curves": curves, "groups": groups} | counts)
        output.write_text(text, encoding="utf-8", errors="backslashreplace")  # JSON's own escape for a lone surrogate
    say(f"Wrote {output}. Open it in a browser.")


if __name__ == "__main__":
    launch(main, tyro.cli(Args))
