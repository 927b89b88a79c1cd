"""Every rank receives all of a step's episodes, and reads the tokens of few. So long lists stay packed until read."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar


class LazyLists:
    """For a dataclass with slots. Its `PACKED` lists are pickled as arrays, and are lists again to whoever asks."""

    __slots__ = ("_arrays",)
    _arrays: dict[str, "array[Any]"]
    PACKED: ClassVar[dict[str, str]] = {}  # a field: its type code

    def peek(self, name: str) -> Sequence[Any]:
        """A field's numbers, to read and not to change, without unpacking them."""
        try:
            return object.__getattribute__(self, name)
        except AttributeError:
            return self._arrays[name]

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        state: Any = super().__getstate__()
        fields, arrays = (state[0] or {}) | state[1], {}
        fields.pop("_arrays", None)
        for name, code in self.PACKED.items():
            with suppress(TypeError):  # a fork may keep other things there
                arrays[name] = array(code, fields[name])
                del fields[name]
        return fields, arrays

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        fields, self._arrays = state
        for name, value in fields.items():
            setattr(self, name, value)

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> list[Any]:
            if name not in self.PACKED:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            setattr(self, name, self._arrays.pop(name).tolist())
            return getattr(self, name)
