"""A run's folder and its life: claim it, resume, log and checkpoint each step, stop on a signal, export."""

import contextlib
import copy
import fcntl
import glob
import json
import sys
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NoReturn, Self

import torch

from common import interrupts, ranks
from common.console import say
from common.data.prompts import Order
from common.errors import UserError, import_extra, require
from common.flags import fixed_flags, spelled
from common.interrupts import Interrupted
from common.models.loader import Source
from common.policy import Policy
from common.run import checkpoints, files, values
from common.run.export import check_merge, export
from common.run.flags import RunFlags
from common.run.logs import JOURNALS, Logs
from common.run.metrics import Meter, now

OWN_FILES = ("config.json", "checkpoints", "model", "models", *JOURNALS)
DATA_VERSION = 1  # raise it when the same files give other prompts, so that older runs still resume
RECORDS = {"fingerprints", "earlier"}  # in config.json, beside the flags and the facts of the latest start


def _versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name in ("plainrl", "transformers", "tokenizers", "peft", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions | {"torch": str(torch.__version__)}  # the package's metadata may leave out the build, as +cu130


@dataclass(frozen=True)
class Origin:
    """What a run knows of the script that makes it."""

    text: bytes | None = None
    fixed_flags: Collection[str] = ()
    meter: type[Meter] = Meter
    fields_of: Callable[[str, Any], dict[str, Any]] = values.fields_of


class Run:
    """All ranks make every call. `flags` is recorded; the keyword arguments are the flags of the same names."""

    def __init__(
        self,
        script: str,
        flags: dict[str, Any],
        *,
        output_dir: str | None,
        steps: int,
        resume: bool = False,
        save_every: int = 0,
        keep_checkpoints: int = 2,
        eval_every: int = 0,
        save_rollouts: bool = False,
        profile: bool = False,
        track: bool = False,
        export_every: int = 0,
        export_dtype: str | None = None,
        merge_lora: bool = False,
        run_origin: Origin | None = None,
    ) -> None:
        """Check the folder. Nothing is written before `start`, so a mistyped flag leaves nothing behind."""
        self.steps, self.save_every, self.keep, self.eval_every = steps, save_every, keep_checkpoints, eval_every
        self.resume, self.save_rollouts, self.profile, self.track = resume, save_rollouts, profile, track
        self.export_every, self.export_dtype, self.merge_lora = export_every, export_dtype, merge_lora
        self.started, run_id = ranks.gather([(datetime.now(), uuid.uuid4().hex[:8])])[0]
        self.folder = Path(output_dir or f"runs/{script}-{self.started:%Y%m%d-%H%M%S}-{run_id[:4]}").expanduser()
        facts = {"script": script, "id": run_id, "world_size": ranks.world_size(), "versions": _versions()}
        facts["started"] = self.started.isoformat()
        self.config: dict[str, Any] = json.loads(json.dumps(flags | facts, default=str))
        self.previous: dict[str, Any] = {}
        self.logs: Logs | None = None
        self._changed: dict[str, Any] = {}  # the earlier values of flags that a resume changes
        self.origin = run_origin or import_module("common._released").ORIGIN
        self._noted: set[str] = set()
        self._other_rows = False
        if merge_lora:
            check_merge(Source(flags["model"], flags["trust_remote_code"]), flags["lora_rank"])
        if track:
            import_extra("wandb", "wandb", "--track")
        require(self.folder.is_dir() or not self.folder.exists(), f"--output-dir {self.folder} is a file.")
        if self._holds_earlier_run():
            self._read_previous()

    @classmethod
    def from_flags(cls, script_file: str, args: RunFlags, *, steps: int) -> Self:
        """A run that is named after the script's `__file__`, and keeps a copy of it."""
        flags, script = asdict(args), Path(script_file)
        options = {name: flags[name] for name in Run.__init__.__kwdefaults__ or () if name in flags}
        origin = Origin(script.read_bytes(), fixed_flags(type(args)))
        return cls(script.stem, flags, output_dir=args.output_dir, steps=steps, run_origin=origin, **options)

    def _holds_earlier_run(self) -> bool:
        """Without --resume, such a folder is refused."""
        used = any((self.folder / name).exists() for name in OWN_FILES)
        require(self.resume or not used, f"{self.folder} holds an earlier run. Pass --resume, or another --output-dir.")
        return used

    def _read_previous(self) -> None:
        try:
            self.previous = json.loads((self.folder / "config.json").read_text())
            self.config |= {name: self.previous[name] for name in ("id", "started")}
            self.started = datetime.fromisoformat(self.previous["started"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"Cannot resume: {self.folder} has no config.json of a plainrl run.") from None
        # A run that kept no script may bear the name of the one that its own was copied from. Its flags must tell.
        kept_script = (self.folder / f"{self.previous.get('script')}.py").exists()
        renamed = self.origin.text and not kept_script and self.previous.keys() - RECORDS <= self.config.keys()
        for name in self.origin.fixed_flags if renamed else ("script", *self.origin.fixed_flags):
            today = self.config.get(name)
            before = self.previous.get(name, 0 if name == "holdout" else today)  # a flag may be newer than the run
            label = "the script" if name == "script" else spelled(name)
            require(before == today, f"Cannot resume: {label} was {before}, and is now {today}.")
        self._changed = {
            name: self.previous[name]
            for name, value in self.config.items()
            if self.previous.get(name, value) != value
            and name not in ("script", "resume", "versions", "world_size", "output_dir", "config")
        }
        if changes := [f"{spelled(name)} {old} -> {self.config[name]}" for name, old in self._changed.items()]:
            say("Flags that differ from the earlier run: " + "; ".join(changes))

    def identify(self, **fingerprints: str) -> None:
        """Record what the run is made from, and refuse to resume from anything else."""
        before = self.previous.get("fingerprints", {})
        self.config["fingerprints"] = self.config.get("fingerprints", before) | fingerprints | {"version": DATA_VERSION}
        for name, value in fingerprints.items():
            if before.get(name, value) == value:
                continue
            if name == "dataset" and before.get("version") != DATA_VERSION:
                self._other_rows = True  # `start` warns, since the checkpoint has the earlier number of rows
                continue
            more = " Its rows, or the prompts made from them, have changed." if name == "dataset" else ""
            raise UserError(
                f"Cannot resume: --{name} is not what the run started with ({self.previous.get(name)}).{more}"
            )

    def _claim(self) -> None:
        """Lock the folder. Workers outlive a torchrun that was killed, and two writers would ruin it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = (self.folder / ".lock").open("w")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, a forked child does not inherit it
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another process is still writing to {self.folder}. Stop it first.") from None
        except OSError:
            pass  # some network file systems have no locks
        self._holds_earlier_run()  # one may have begun while the model was loading

    def _keep_script(self, step: int) -> None:
        """Copy the script into the folder. If it has been edited since, the earlier copies stay too."""
        name = self.config["script"]
        copies = [*self.folder.glob(f"{glob.escape(name)}.py")]
        copies += sorted(self.folder.glob(f"{glob.escape(name)}.from-step-*.py"))
        if self.origin.text is None or (copies and copies[-1].read_bytes() == self.origin.text):
            return
        path = self.folder / (f"{name}.from-step-{step:06d}.py" if copies else f"{name}.py")
        path.write_bytes(self.origin.text)
        if copies:
            say(f"The script differs from {copies[-1]}, and is kept as {path.name}.")

    def start(self, policy: Policy, optimizer: torch.optim.Optimizer, **carried: Any) -> int:
        """Open the folder and load its newest checkpoint, if any. Returns the number of steps already made.

        `carried` are dataclasses whose fields checkpoints are to hold as well.
        """
        self.policy, self.optimizer, self.carried = policy, optimizer, carried
        self.identify(model=policy.fingerprint)
        with files.writing(self.folder):
            if ranks.rank() == 0:
                self._claim()
        ranks.barrier()
        found = checkpoints.newest(self.folder / "checkpoints")
        finished = not found and (self.folder / "model").exists()
        require(not finished, f"{self.folder} holds a finished run without its checkpoints. Use another --output-dir.")
        state: dict[str, Any] = found[1] if found else {"step": 0, "journals": {}, "carried": {}}
        self.first = state["step"] + 1
        same = len(set(ranks.gather([self.first]))) == 1
        require(same, f"The ranks see different checkpoints in {self.folder}. All nodes must share --output-dir.")
        fix = f"To evaluate its result, pass --model {self.folder / 'model'} --steps 0 without --resume."
        require(
            state["step"] <= self.steps,
            f"The run has made {state['step']} steps, more than --steps {self.steps}. {fix}",
        )
        if found:
            if self._other_rows:
                then, today = state["carried"].get("order", {}).get("size"), getattr(carried.get("order"), "size", None)
                say(
                    f"Warning: the data gave {then} rows when an earlier release made this run, and gives {today} now, "
                    "with another fingerprint. This release reads some rows differently. If the files have changed "
                    "too, the run goes on with the new ones."
                )
            for name, fields in checkpoints.load(found[0], policy, optimizer).items():
                require(name in carried, f"Cannot resume: {found[0]} carries `{name}`, and this script does not.")
                for field, value in fields.items():
                    object.__setattr__(carried[name], field, value)  # even if the dataclass is frozen
            say(f"Resuming after step {state['step']}, from {found[0]}.")
        change = [{"until_step": state["step"], "flags": self._changed}] if self._changed else []
        if earlier := self.previous.get("earlier", []) + change:
            self.config["earlier"] = earlier
        if policy.settings.longest - 1 > policy.budget:
            say(f"An episode longer than the {policy.budget} of --micro-batch-tokens will get a pass of its own.")
        if ranks.rank() == 0:
            with files.writing(self.folder):
                files.draft_of(self.folder / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")
                files.publish(self.folder / "config.json")
                self._keep_script(self.first)
                self.logs = Logs(self.folder, state["step"], self.steps, state["journals"])
            if self.track:
                self.logs.track(self.config)
        interrupts.listen(announce=ranks.rank() == 0)
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "_updated", True))
        self._saved = state["step"]
        return state["step"]

    def evaluation_due(self, step: int) -> bool:
        return step in (0, self.steps) or bool(self.eval_every and step % self.eval_every == 0)

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[Meter]:
        """Yields the step's meter. Afterwards: log, save if that is due, and exit if a signal came."""
        meter = self.origin.meter()
        # The second step is the first that is typical.
        tracing = self.profile and step == min(self.first + 1, self.steps)
        before = copy.deepcopy(self._carried_fields()) if step > self._saved + 1 else {}
        self._updated = False
        try:
            with torch.profiler.profile() if tracing else contextlib.nullcontext() as profiler:
                start = now()
                with self._interruptible(meter):
                    yield meter
                if meter.episodes:
                    meter.values.setdefault("time/step", now() - start - meter.values.get("time/eval", 0))
            if self._interrupted and not self._updated:
                if step > self._saved + 1:
                    self._save(step - 1, before)
                self._exit(max(step - 1, 0), max(ranks.gather([interrupts.received])))
            self._end_step(step, meter, profiler)
        except BaseException:
            self._close()  # so that the progress bar does not print over the message
            raise

    @contextlib.contextmanager
    def _interruptible(self, meter: Meter) -> Iterator[None]:
        """A signal ends sampling and scoring at once, unless the weights are halfway through the step's updates."""
        self._interrupted = False
        interrupts.allowed = lambda: not self._updated or meter.is_timing("eval")
        try:
            yield
        except Interrupted as interruption:
            self._interrupted = True
            if not interruption.shared:
                with contextlib.suppress(Interrupted):
                    ranks.gather(None)
        finally:
            interrupts.allowed = bool

    def _end_step(self, step: int, meter: Meter, profiler: torch.profiler.profile | None) -> None:
        for order in self.carried.values():
            if isinstance(order, Order) and step:
                meter.set({"epoch": order.position / order.size})
        figures = meter.result()
        for note in meter.notes:
            if note not in self._noted:
                self._noted.add(note)
                say(note)
        with files.writing(self.folder):
            if profiler:
                profiler.export_chrome_trace(str(self.folder / f"trace-rank{ranks.rank()}.json"))
            if self.logs and (step or meter.held_out):
                if self.save_rollouts and step:
                    self.logs.write_rollouts(step, meter.episodes, self.policy.tokenizer.fingerprint)
                if self.save_rollouts and meter.held_out:
                    self.logs.write_rollouts(
                        step, meter.held_out, self.policy.tokenizer.fingerprint, "eval_rollouts.jsonl"
                    )
                self.logs.write(step, figures, meter.episodes, meter.held_out)
                if step:
                    self.logs.count_idle(meter.idle or figures.get("grad_norm") == 0)
        if step == self.first:  # so that a value that cannot be saved costs one step, and not all until the first save
            checkpoints.carried_aside(self._carried_fields())
        if step and self.export_every and step % self.export_every == 0:
            evaluation = {name: value for name, value in figures.items() if name.startswith("eval/")}
            self._export(self.folder / "models" / f"step-{step:06d}", evaluation)
        stop = max(ranks.gather([interrupts.received]))
        if step and (stop or step == self.steps or (self.save_every and step % self.save_every == 0)):
            self._save(step, self._carried_fields())
        if stop and (step < self.steps or self._interrupted):
            self._exit(step, stop)

    def _save(self, step: int, carried: dict[str, dict[str, Any]]) -> None:
        with files.writing(self.folder):
            state = {"step": step, "journals": self.logs.sync() if self.logs else {}, "carried": carried}
        checkpoints.save(self.folder / "checkpoints", self.policy, self.optimizer, state, self.keep)
        self._saved = step

    def _exit(self, step: int, number: int) -> NoReturn:
        say(f"Stopped after step {step}. To go on, add --resume --output-dir {self.folder}")
        ranks.barrier()
        sys.exit(128 + number)

    def _carried_fields(self) -> dict[str, dict[str, Any]]:
        return {name: self.origin.fields_of(name, value) for name, value in self.carried.items()}

    def _close(self) -> None:
        interrupts.stop_listening()
        if self.logs:
            self.logs.close()
            self._lock.close()

    def _export(self, folder: Path, figures: dict[str, Any]) -> None:
        export(self.policy, folder, self.config, figures, self.export_dtype or "float32", self.merge_lora)

    def finish(self) -> None:
        exports = self.steps or self.export_every or self.export_dtype or self.merge_lora
        if exports:
            self._export(self.folder / "model", self.logs.last_evaluation() if self.logs else {})
        self._close()
        if self.logs:
            self.logs.show_samples()
        say(
            f"\nThe metrics are in {self.folder}"
            + (f", and the model is in {self.folder / 'model'}" if exports else "")
        )
