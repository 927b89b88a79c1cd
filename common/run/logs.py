"""Where a step's metrics and samples go: the .jsonl files, TensorBoard, W&B and the terminal."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.console import say
from common.episodes import Episode
from common.errors import import_extra
from common.run import files
from common.run.metrics import Meter
from common.run.offline import shown_name
from common.run.samples import finite, groups, sample_rows, short_group, some_completions

JOURNALS = ("metrics.jsonl", "rollouts.jsonl", "eval_rollouts.jsonl", "sample_groups.jsonl")
SHOW_EVERY = 20  # steps between the groups that the terminal shows
ON_THE_BAR = {
    "reward/mean": "reward={:.3f}",
    "length/mean": "length={:.0f}",
    "grad_norm": "grad={:.2g}",
    "constant_groups": "constant={:.0%}",
    "tokens_per_second": "tokens/s={:.0f}",
}
ON_AN_OFFLINE_BAR = {"loss": "loss={:.3f}"} | {name: ON_THE_BAR[name] for name in ("grad_norm", "tokens_per_second")}


def _json_line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, default=str).encode() + b"\n"


def _rollout_row(step: int, group: list[Episode], tokenizer: str) -> dict[str, Any]:
    prompt, several_turns = group[0].prompt, any(len(episode.turns) > 1 for episode in group)
    as_text = not several_turns and all(turn.keys() == {"role", "content"} for e in group for turn in e.turns)
    row: dict[str, Any] = {
        "step": step,
        "prompt": prompt.content,
        "completions": [episode.completion if as_text else episode.turns for episode in group],
        "rewards": [finite(episode.reward) for episode in group],
        "finished": [episode.finished for episode in group],
        "prompt_ids": list(prompt.ids),
        "completion_ids": [episode.ids for episode in group],
        "tokenizer": tokenizer,
    }
    variables = {name: value for name, value in prompt.options.items() if name != "tools"}
    settings: dict[str, Any] = {
        "system": prompt.system,
        "tools": prompt.options.get("tools"),
        "chat_template_kwargs": variables,
    }
    settings |= {"dataset": prompt.held_out, "source": prompt.source, "row": prompt.row, "prompt_id": prompt.id}
    settings["gold"] = prompt.gold
    row |= {name: value for name, value in settings.items() if value}
    if several_turns or not all(all(episode.chosen) for episode in group):
        row["completion_masks"] = [[int(chosen) for chosen in episode.chosen] for episode in group]
    if any(episode.notes for episode in group):
        row["extra"] = [episode.notes for episode in group]
    return row


def _metric_lines(folder: Path) -> list[bytes]:
    path = folder / "metrics.jsonl"
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def last_evaluation(folder: Path, until: int) -> dict[str, Any]:
    """The step and metrics of the last evaluation up to a step. It may precede a resume, so the file is read."""
    rows = (json.loads(line) for line in reversed(_metric_lines(folder)) if b'"eval/' in line and line.endswith(b"\n"))
    row: dict[str, Any] = next((row for row in rows if row["step"] <= until), {})
    return {name: value for name, value in row.items() if name == "step" or name.startswith("eval/")}


def _keep_whole_lines(path: Path, size: int, evaluated: int | None) -> None:
    """Keep the lines that start in the first `size` bytes, and those that the step `evaluated` has gained since."""
    if path.stat().st_size < size:
        say(f"Warning: {path} is shorter than at the checkpoint. Its complete lines are kept.")
    with path.open("r+b") as file:
        end, gained = 0, f'{{"step": {evaluated},'.encode()
        while (line := file.readline()).endswith(b"\n") and (end < size or line.startswith(gained)):
            end += len(line)
        file.truncate(end)


class Logs:
    """Exists only on rank 0. Each step's writes are flushed, so a failed write stops the run at once."""

    def __init__(
        self, folder: Path, start: int, steps: int, sizes: dict[str, int], evaluated: bool, offline: bool
    ) -> None:
        """Continue after step `start`. The .jsonl files are truncated to the `sizes` that the checkpoint recorded.

        If that step is `evaluated`, its lines stay, although they may be newer than the checkpoint.
        """
        self.folder, self.start, self.steps, self.offline = folder, start, steps, offline
        for name in JOURNALS:
            if (folder / name).exists():
                _keep_whole_lines(folder / name, sizes.get(name, 0), start if evaluated else None)
        # TensorBoard discards what a crashed attempt logged from `purge_step` on.
        self.board = SummaryWriter(str(folder), purge_step=start + 1 if start else 0)
        self.bar = tqdm(total=steps, initial=start, unit="step", dynamic_ncols=True, disable=start == steps)
        self.tracker: Any = None
        self.evaluations: list[tuple[int, str]] = []  # the first and the latest

    def track(self, config: dict[str, Any]) -> None:
        wandb = import_extra("wandb", "wandb", "--track")
        project = os.environ.get("WANDB_PROJECT", "plainrl")
        options = {"name": self.folder.name, "id": config["id"], "resume": "allow", "config": config}
        self.tracker = wandb.init(project=project, dir=self.folder, **options)
        self.tracker.define_metric("*", step_metric="step")

    def _keep_images(self, images: Sequence[str | bytes]) -> list[str]:
        """The image paths to write in rollouts.jsonl, for gpo.py. An image given as bytes is saved to a file."""
        paths = []
        for image in images:
            if isinstance(image, bytes):
                paths.append(f"images/{hashlib.sha256(image).hexdigest()[:16]}")
                (self.folder / "images").mkdir(exist_ok=True)
                (self.folder / paths[-1]).write_bytes(image)
            else:
                paths.append(str(Path(image).resolve()))
        return paths

    def write_rollouts(self, step: int, episodes: Sequence[Episode], tokenizer: str, name: str) -> None:
        with (self.folder / name).open("ab") as file:
            for group in groups(episodes):
                images = self._keep_images(group[0].prompt.images)
                file.write(_json_line(_rollout_row(step, group, tokenizer) | ({"images": images} if images else {})))

    def write_samples(self, step: int, meter: Meter, keep_all: bool) -> None:
        """Keep groups for benchmark.view, and show one now and then."""
        with (self.folder / "sample_groups.jsonl").open("ab") as file:
            for episodes, held_out in (meter.episodes, False), (meter.held_out, True):
                file.writelines(map(_json_line, sample_rows(step, episodes, meter.advantages, held_out, keep_all)))
        if meter.episodes and (step == self.start + 1 or step % SHOW_EVERY == 0):
            say(short_group(step, meter.episodes, meter.advantages, self.offline))

    def write(
        self, step: int, values: dict[str, float], episodes: Sequence[Episode], held_out: Sequence[Episode]
    ) -> None:
        row = {name: finite(value) for name, value in sorted(values.items())}
        whole = {"step": step} | row
        with (self.folder / "metrics.jsonl").open("ab") as file:
            # If a resume repeats an interrupted evaluation, merge its metrics into that step's existing line.
            if step == self.start and (lines := _metric_lines(self.folder)):
                earlier = json.loads(lines[-1])
                if earlier["step"] == step:
                    whole = earlier | whole
                    file.truncate(file.tell() - len(lines[-1]))
            file.write(_json_line(whole))
        known = {name: value for name, value in row.items() if value is not None}
        texts = {tag: some_completions(x) for tag, x in (("samples", episodes), ("eval/samples", held_out)) if x}
        for name, value in known.items():
            self.board.add_scalar(name, value, step, new_style=True)
        for tag, text in texts.items():
            self.board.add_text(tag, text, step)
        self.board.flush()
        if self.tracker:
            self.tracker.log({"step": step} | known)
        if step > self.start:
            self._progress(step, known)
        if held_out and not self.offline:
            self.evaluations[1:] = [(step, texts["eval/samples"])]
        if scores := {name: value for name, value in known.items() if name.startswith("eval/")}:
            scores = {shown_name(name): x for name, x in scores.items()} if self.offline else scores
            shown = {name[5:]: x for name, x in scores.items() if not name.endswith(("/min", "/max", "/unscored"))}
            shown = {name: x for name, x in shown.items() if not (name.endswith("/scored") and x == 1)}
            figures = [f"{name} {x:,}" if isinstance(x, int) else f"{name} {x:.3f}" for name, x in shown.items()]
            say(f"Step {step}, held out: {', '.join(figures)}")

    def _progress(self, step: int, values: dict[str, float]) -> None:
        forms = ON_AN_OFFLINE_BAR if self.offline else ON_THE_BAR
        fields = [form.format(values[name]) for name, form in forms.items() if name in values]
        self.bar.set_postfix_str(" ".join(fields), refresh=False)
        self.bar.update()
        if values.get("skipped_updates"):
            say(f"Warning: step {step} had a gradient that was not finite (NaN or inf), so that update was skipped.")

    def sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name in JOURNALS if (path := self.folder / name).exists()}

    def sync(self) -> None:
        for name in self.sizes():
            files.sync(self.folder / name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        self.bar.close()
        with suppress(OSError):  # `write` has reported it
            self.board.close()
        if self.tracker:
            self.tracker.finish(exit_code=1 if failure else 0)

    def show_samples(self) -> None:
        for step, samples in self.evaluations:
            say(f"\nHeld-out completions {f'after step {step}' if step else 'before training'}:\n{samples}")
