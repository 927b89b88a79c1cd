"""plainrl against itself: `python -m benchmark.studies`. Every figure is one run in a fresh process."""

import json
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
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


class Studies:
    def __init__(self, args: Args, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.rows = read_gsm8k(args.gsm8k)
        self.results = Results(args.results / "studies.json")
        self.small = random_model.build(
            "small", (row["question"] + row["answer"] for row in self.rows), folder / "small"
        )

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
        for label, switch, workload in [
            ("oneDNN's matrix products", "onednn", "grpo-short"),
            ("Packed weights in sampling", "packed-weights", "grpo-short"),
            ("Dropping finished rows", "dropping-rows", "grpo-short"),
            ("Tiled log-probabilities", "tiled-logprobs", "grpo-short"),
            ("Shared prefixes", "shared-prefixes", "grpo-long"),
            ("Fused AdamW", "fused-adamw", "grpo-long"),
            ("Skipping completions without an advantage", "skipping", "grpo-gsm8k"),
            ("Keeping freed memory, in huge pages", "kept-memory", "rloo-short"),
        ]:
            script = f"{WORKLOADS[workload].script}.py"
            on = self.run(workload, [script], workload)
            off = self.run(f"{workload} without {switch}", ["-m", "benchmark.without", switch, script], workload)
            table.append([label, workload, *_pair(on, off, "step_seconds"), *_pair(on, off, "peak_gib")])
        publish(
            self.args.results,
            "optimisations",
            ["Optimisation", "Workload", "Seconds with", "without", "Peak GiB with", "without"],
            table,
        )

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
        publish(self.args.results, "ranks", ["Ranks", "`--parallel`", "Tokens/s", "Peak GiB of a rank"], table)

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
            getattr(studies, name)()
