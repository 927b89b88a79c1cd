"""plainrl against itself: `python -m benchmark.studies`. Every run has a fresh process."""

import json
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import tyro

from benchmark import random_model
from benchmark.measure import RESULTS, Results, flags, publish, speed, train
from benchmark.workloads import MODEL, WORKLOADS, read_gsm8k, write_prompts


@dataclass
class Args:
    gsm8k: str = "openai/gsm8k"  # hub id, or the path of GSM8K's train.jsonl
    model: str = MODEL  # hub id or folder
    studies: tuple[str, ...] = ("optimisations", "padded", "scaling", "ranks", "startup", "compile")
    results: Path = RESULTS  # runs that this folder holds already are not made again


@dataclass
class Trial:
    """A run that is made as it is, and then with each of some optimisations switched off."""

    workload: str
    description: str
    switches: dict[str, str]  # a name in benchmark/without.py: its label
    repeats: int = 1
    figure: str = "last_step_seconds"
    more: dict[str, Any] = field(default_factory=dict)


TRIALS = [
    Trial("grpo-long", "A step", {"shared-prefixes": "Shared prefixes"}),
    Trial("grpo-gsm8k", "A step", {"skipping": "Skipping completions without an advantage"}),
    Trial(
        "grpo-short",
        "A step",
        {
            "products": "Our own matrix products, and all that builds on them",
            "packed-attention-kernel": "Training's attention in C",
            "pointwise-kernels": "Normalisation and the MLP's gate in C",
        },
        repeats=2,
    ),
    # A small gain drowns in the noise of a whole first step, so these time less, and more often.
    Trial(
        "grpo-gsm8k",
        "Sampling 256 tokens",
        {
            "packed-weights": "Packed weights in sampling",
            "attention-kernel": "Decoding's attention in C",
        },
        repeats=2,
        figure="sample_seconds",
        more=dict(max_new_tokens=256),
    ),
    Trial(
        "grpo-short",
        "The reference",
        {"reading-room": "Larger passes without a gradient"},
        repeats=2,
        figure="prepare_seconds",
    ),
    Trial(
        "grpo-short",
        "A second step of 32 tokens",
        {
            "tiled-logprobs": "Tiled log-probabilities",
            "halved-weights": "Frozen weights in bfloat16, if exact",
            "kept-memory": "Keeping freed memory",
            "fused-adamw": "Fused AdamW",
        },
        repeats=2,
        more=dict(max_new_tokens=32, steps=2),
    ),
]


class Studies:
    def __init__(self, args: Args, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.rows = read_gsm8k(args.gsm8k)
        self.small = random_model.build(
            "small", (row["question"] + row["answer"] for row in self.rows), folder / "small"
        )

    def make(self, study: str) -> None:
        self.results = Results(self.args.results / "studies" / f"{study}.json")
        getattr(self, study)()

    def run(self, name: str, command: list[str], workload: str, **more: Any) -> dict[str, Any]:
        """One step of a workload from the speed benchmark, with at most 128 new tokens and any flags changed."""
        work, data = WORKLOADS[workload], self.folder / "prompts.jsonl"
        values = dict(
            model=self.args.model, dataset=data, reward=f"benchmark/workloads.py:{work.reward}", steps=1, epochs=1
        )
        values |= (
            dict(prompts_per_step=2, group_size=8, max_new_tokens=min(work.max_new_tokens, 128), kl_coef=work.kl_coef)
            | more
        )
        write_prompts(data, self.rows, work, values["prompts_per_step"] * values["steps"], repeat=0)  # type: ignore[operator]
        return self.results.get(name, partial(speed, command + flags(**values, learning_rate=1e-6)))

    def optimisations(self) -> None:
        table = []
        for trial in TRIALS:
            runs: dict[str, list[dict[str, Any]]] = {switch: [] for switch in ("nothing", *trial.switches)}
            for repeat in range(trial.repeats):  # in turns, so that a slow spell of the machine falls on all alike
                for switch, made in runs.items():
                    name = f"{trial.workload}, {trial.description.lower()}, without {switch} {repeat}"
                    command = ["-m", "benchmark.without", switch, "grpo.py"]
                    made.append(self.run(name, command, trial.workload, **trial.more))
            for switch, label in trial.switches.items():
                sides = runs["nothing"], runs[switch]
                seconds, peaks = (
                    [f"{median(run[key] for run in side):.3g}" for side in sides] for key in (trial.figure, "peak_gib")
                )
                ratios = ", ".join(
                    f"{off[trial.figure] / on[trial.figure]:.2f}" for on, off in zip(*sides, strict=True)
                )
                table.append([label, f"{trial.description}, {trial.workload}", *seconds, ratios, *peaks])
        header = [
            "Optimisation",
            "Timed",
            "Seconds with",
            "without",
            "Ratio in each repeat",
            "Peak GiB with",
            "without",
        ]
        publish(self.args.results, "optimisations", header, table)

    def compile(self) -> None:
        table = []
        for on in (False, True):
            run = self.run(f"two steps, compile {on}", ["grpo.py"], "grpo-short", compile=on, steps=2)
            table.append(
                ["`--compile`" if on else "default", *(f"{run[k]:.1f}" for k in ("step_seconds", "last_step_seconds"))]
            )
        publish(self.args.results, "compile", ["Flags", "Seconds a step, over the first two", "Second step"], table)

    def padded(self) -> None:
        groups = self.folder / "groups.jsonl"
        answers = [row["answer"] for row in self.rows[:16]]
        scored = [
            {"prompt": self.rows[i]["question"], "completions": answers[i::2], "rewards": list(range(8))}
            for i in (0, 1)
        ]
        groups.write_text("".join(json.dumps(row) + "\n" for row in scored))
        offline = ["gpo.py", *flags(model=self.args.model, dataset=groups, steps=1, prompts_per_step=2, kl_coef=0.04)]
        pairs = {
            "ppo.py": [self.run(f"ppo fast {on}", ["ppo.py"], "grpo-short", fast_path=on) for on in (True, False)],
            "gpo.py": [
                self.results.get(f"gpo fast {on}", partial(speed, offline + flags(fast_path=on)))
                for on in (True, False)
            ],
        }
        table = [
            [f"`{name}`", *_pair(a, b, "tokens_per_second"), *_pair(a, b, "peak_gib")] for name, (a, b) in pairs.items()
        ]
        publish(self.args.results, "padded", ["Script", "Tokens/s, fast", "padded", "Peak GiB, fast", "padded"], table)

    def scaling(self) -> None:
        table = []
        for prompts, tokens, rows in [(8, 64, 256), (80, 64, 256), (80, 64, 64), (8, 640, 256)]:
            options = dict(model=self.small, prompts_per_step=prompts, max_new_tokens=tokens, sample_rows=rows)
            run = self.run(f"small {prompts} prompts {tokens} tokens {rows} rows", ["grpo.py"], "grpo-short", **options)
            table.append(
                [
                    prompts,
                    tokens,
                    rows,
                    f"{run['step_seconds']:.1f}",
                    f"{run['tokens_per_second']:.0f}",
                    f"{run['peak_gib']:.2f}",
                ]
            )
        publish(
            self.args.results,
            "scaling",
            ["Prompts", "New tokens", "`--sample-rows`", "Seconds", "Tokens/s", "Peak GiB"],
            table,
        )

    def ranks(self) -> None:
        table = []
        for count, mode in [(1, "ddp"), (2, "ddp"), (2, "fsdp")]:
            launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(count), "grpo.py"]
            run = self.run(f"{count} ranks {mode}", launcher, "grpo-long", parallel=mode, steps=2)
            table.append([count, mode, f"{run['tokens_per_second']:.1f}", f"{run['peak_gib']:.2f}"])
        header = ["Ranks", "`--parallel`", "Tokens/s", "Peak GiB of a rank"]
        publish(self.args.results, "ranks", header, table)

    def startup(self) -> None:
        def measure(count: int) -> dict[str, float]:
            data = self.folder / "many.jsonl"
            with data.open("w") as file:
                file.writelines(
                    json.dumps({"question": f"What is {i} + {i % 97}?", "answer": i + i % 97}) + "\n"
                    for i in range(count)
                )
            run = train(
                ["grpo.py", *flags(model=self.small, dataset=data, steps=1, prompts_per_step=1, max_new_tokens=1)]
            )
            return {"file_mib": data.stat().st_size / 2**20, "seconds": run["wall"], "peak_gib": run["rss_gib"]}

        runs = {
            count: self.results.get(f"start-up with {count} rows", partial(measure, count))
            for count in (100, 100_000, 1_000_000)
        }
        table = [
            [f"{n:,}", f"{r['file_mib']:.1f}", f"{r['seconds']:.0f}", f"{r['peak_gib']:.2f}"] for n, r in runs.items()
        ]
        publish(self.args.results, "startup", ["Rows", "File, MiB", "Seconds", "Peak GiB"], table)


def _pair(first: dict[str, Any], second: dict[str, Any], key: str) -> list[str]:
    return [f"{run[key]:.3g}" for run in (first, second)]


if __name__ == "__main__":
    args = tyro.cli(Args)
    with tempfile.TemporaryDirectory() as folder:
        studies = Studies(args, Path(folder))
        for name in args.studies:
            studies.make(name)
