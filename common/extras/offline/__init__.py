"""gpo.py's data. A script imports these two names from `common`."""

from common.extras.offline.groups import Group, OfflineTask

__all__ = ["Group", "OfflineTask"]
