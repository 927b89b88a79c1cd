"""What the sampler launches, computes and holds: `python -m benchmark.sampler`. These are counts, and need no GPU."""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import tyro

from benchmark.lab import random_model
from benchmark.lab.measure import train
from benchmark.lab.store import Results, StoreFlags, publish
from benchmark.lib.command import flags
from benchmark.lib.files import ROOT, Row, write_jsonl
from common import ranks
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Prompt
from common.errors import require
from common.fast.path import FastPath
from common.policy import Policy, Settings

GROUP, ROWS = 8, 64


def launches(folder: Path) -> Row:
    words = flags(results=folder, stages=["speed", "more_speed"], only="decoding")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # which makes it a rehearsal
    subprocess.run([sys.executable, "-m", "benchmark.gpu", *words], cwd=ROOT, env=env, check=True)
    stages = json.loads((folder / "gpu.json").read_text())["stages"]
    checks = stages["speed"]["checks"] | stages["more_speed"]["checks"]
    return {"counts": {name: check["figures"] for name, check in checks.items() if check["status"] == "passed"}}


def _decode(model: str, episodes: list[Episode], turns: list[list[int]], between: int = 0) -> Row:
    """Give each episode turns of these lengths, with so many of an environment's tokens between them."""
    settings = Settings(
        fast_path=FastPath(), longest=2048, longest_prompt=100, precision="bfloat16", many_turns=len(turns) > 1
    )
    sampler: Any = Policy(Tokenizer(model), settings).to(ranks.device()).sampler
    passes: list[int] = []
    with sampler.current_weights():
        sampler.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
        for number, lengths in enumerate(turns):
            for episode in episodes:
                episode.extend([1] * between * bool(number), chosen=False)
            ends = {id(e): len(e.ids) + length for e, length in zip(episodes, lengths, strict=True)}
            for live, _, _ in sampler.decode(episodes, max(lengths), ROWS):
                for episode in live:
                    episode.append(2 + episode.seed[0] % 200, 0.0)
                    episode.finished = len(episode.ids) == ends[id(episode)]
        keys, values = sampler._kept[0].cache.layers[0]
    return {"passes": len(passes), "computed": sum(passes), "bytes": keys.element_size() + values.element_size()}


def _episodes(prompts: int, group: int) -> list[Episode]:
    texts = [Prompt(random.Random(p).choices(range(1, 256), k=100)) for p in range(prompts)]
    return [Episode(texts[i // group], (i,)) for i in range(prompts * group)]


def skewed(model: str) -> Row:
    rng, episodes = random.Random(0), _episodes(64, GROUP)
    lengths = [min(1024, math.ceil(rng.lognormvariate(math.log(50), 1))) for _ in episodes]
    return _decode(model, episodes, [lengths]) | {"ideal": math.ceil(sum(lengths) / ROWS) + max(lengths)}


def many_turns(model: str) -> Row:
    episodes = _episodes(8, 1)
    figures = _decode(model, episodes, [[30] * len(episodes)] * 16, between=20)
    return figures | {"tokens": sum(len(episode.sequence) for episode in episodes)}


def memory(model: str, folder: Path) -> Row:
    data = write_jsonl(folder / "prompts.jsonl", [{"prompt": f"Question {i}"} for i in range(32)])
    common = dict(model=model, dataset=data, reward="benchmark/lib/workloads.py:varied", steps=1, prompts_per_step=32)
    stops = [str(digit) for digit in range(10)]
    runs = {str(n): train(["grpo.py", *flags(**common, stop=stops, max_new_tokens=n)]) for n in (256, 16_384)}
    require(len({run["rows"][-1]["completion_tokens"] for run in runs.values()}) == 1, "The replies differ.")
    return {limit: round(run["rss_gib"], 3) for limit, run in runs.items()}


def main(args: StoreFlags, folder: Path) -> None:
    ranks.start()
    results = Results(args.results, "sampler", args.reprint)
    model = random_model.build("small", (str(i * 7919) for i in range(20_000)), folder / "model")
    counts = results.get("launches", [], partial(launches, folder))["counts"]
    header = ["A token of", "Launches in the graph", "for each layer", "Launches outside", "Host reads"]
    rows = [
        [name, row["launches_in_graph"], f"{row['launches_in_graph'] / row['layers']:.1f}"]
        + [row["launches_outside"], row["host_reads_a_token"]]
        for name, row in counts.items()
    ]
    publish(args.results, "sampler-launches", header, rows)

    mixed, turns = (results.get(case.__name__, [], partial(case, model)) for case in (skewed, many_turns))
    peaks = results.get("memory", [], partial(memory, model, folder))
    pairs = {
        "Forward passes with skewed lengths, against always-full batches and one tail": (
            mixed["passes"],
            mixed["ideal"],
        ),
        "Tokens computed over 16 turns, against the episodes' tokens": (turns["computed"], turns["tokens"]),
        "Peak GiB at `--max-new-tokens` 16,384, against 256": (peaks["16384"], peaks["256"]),
        "Bytes for a key and a value element, against two bfloat16 numbers": (mixed["bytes"], 4),
    }
    rows = [[name, f"{a:,}", f"{b:,}", f"{a / b:.2f}"] for name, (a, b) in pairs.items()]
    publish(args.results, "sampler-counts", ["Count", "Measured", "Against", "Ratio"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(tyro.cli(StoreFlags), Path(scratch))
