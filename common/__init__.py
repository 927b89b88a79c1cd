"""The mechanics under the four scripts: speed, memory and file formats, and no algorithm."""

from common import _released, ranks  # noqa: F401

_released.install()
