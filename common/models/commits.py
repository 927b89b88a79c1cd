"""The commit of each hub model in a run. It is resolved once, because a branch may move, and a resume reuses it."""

from collections.abc import Mapping
from pathlib import Path

from transformers.utils import cached_file, find_adapter_config_file

_commits: dict[str, str] = {}


def resolve(name: str, revision: str | None = None) -> str | None:
    """None for a folder."""
    if name not in _commits and not Path(name).is_dir():
        found = find_adapter_config_file(name, revision=revision) or cached_file(name, "config.json", revision=revision)
        if found:
            _commits[name] = Path(found).parent.name  # the cache has a folder for each commit
    return _commits.get(name)


def pin(recorded: Mapping[str, str]) -> None:
    """Use the commits of an earlier run."""
    _commits.update(recorded)


def in_use() -> dict[str, str]:
    return dict(_commits)


def forget() -> None:
    """At the end of a run."""
    _commits.clear()
