"""The rules for runs that an earlier release stored."""

from pathlib import Path
from typing import Any, Literal

from common.models.settings import ALL_LINEAR

Config = dict[str, Any]
DataVerdict = Literal["same", "changed", "read differently", "unknown"]

DATA_VERSION = 3  # raise it when the same files give other prompts, so that older runs still resume
KEPT_ON_RESUME = {"fingerprints", "commits", "earlier"}


def upgraded(stored: Config, folder: Path, resumed_by: Config | None = None) -> Config:
    """The config.json of an earlier release, as this one would have written it."""
    config = {"holdout": 0} | stored
    if config.get("loss_type") in ("probability", "log_probability"):  # a run of gpo.py, which always divided
        config.setdefault("divide_by_length", True)
    if "value_lr_factor" in config:  # a run of ppo.py
        config.setdefault("normalize_values", False)
    if config.get("lora_rank"):
        config.setdefault("lora_targets", list(ALL_LINEAR))
    if "directory" not in config and Path(str(config.get("model")), "adapter_config.json").exists():
        config["lora_alpha"] = None  # it had no effect on an adapter that was continued, and is now refused
    # A folder without its script may be a fork's run under its parent's name. So decide by the flags.
    kept_script = (folder / f"{config.get('script')}.py").exists()
    if resumed_by and not kept_script and stored.keys() - KEPT_ON_RESUME <= resumed_by.keys():
        config["script"] = resumed_by["script"]
    return config


def compare_data(run: Config, fingerprint: str, only_upgraded: bool) -> DataVerdict:
    """A fingerprint is of the parsed rows, so another release may get another one from the same files.

    `only_upgraded` says that the files and the flags are the run's, and `common` is not.
    """
    recorded = run.get("fingerprints", {})
    if recorded.get("dataset", fingerprint) == fingerprint:
        return "same"
    if only_upgraded:
        return "read differently"
    return "changed" if recorded.get("version") == DATA_VERSION else "unknown"
