"""A CPU that stands in for a GPU, so that the CUDA branches run on any machine. rehearse.py is its command.

The "GPU" is the device `cpu:0`. Its tensors are ordinary ones with a mark on their storage, and mixing them with
unmarked ones fails as it would on CUDA. Triton's kernels run in its interpreter. FlexAttention and CUDA graphs get
the stand-ins below, and `torch.compile` does nothing. Backward passes run, but are not checked for mixed devices.
A tensor that a fork carries loses its mark on a resume. Paged attention over many rows is plain torch, and NCCL is
gloo on two ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import AuxOutput, BlockMask
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from common import ranks

DEVICE = torch.device("cpu", 0)

# These may take tensors of both kinds.
CROSSING = {"copy_", "_foreach_copy_", "set_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
# The host waits for these, since it needs their values or the size of their result.
READING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"}
READING |= {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount"}
UPLOADING = {"tensor", "as_tensor", "new_tensor"}


def _tensors(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += _tensors(*(value.values() if isinstance(value, dict) else value))
    return found


def _storage(tensor: Any) -> Any:
    while isinstance(tensor, DTensor) or hasattr(tensor, "elem"):  # a shard, or a collective's pending result
        tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor.elem
    return torch.func.debug_unwrap(tensor).untyped_storage()  # FlexAttention's tables are made under vmap


def _on_device(tensor: Tensor) -> bool:
    return getattr(_storage(tensor), "on_device", False)


class Devices(TorchFunctionMode):
    """Follows which tensors would be on the GPU, and counts the times that the host would wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self.host_reads = 0
        self.may_wait = True

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func == Tensor.device.__get__:  # type: ignore[attr-defined]
            return DEVICE if _on_device(args[0]) else func(*args)
        if name in ("to", "cpu", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        if name in ("__getitem__", "__setitem__"):
            self._check_index(args[0], args[1])
            operands = _tensors(args[0], args[2:])
        else:
            operands = _tensors(args, kwargs)
        on_device = any(map(_on_device, operands))
        if on_device and name not in CROSSING:
            self._check_operands(name, operands)
        if name == "copy_" and isinstance(args[1], Tensor):
            self._cross(_on_device(args[1]), _on_device(args[0]), kwargs.get("non_blocking", False))
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]) == DEVICE
        if on_device and name in READING | UPLOADING:
            self._wait(name)
        result = func(*args, **kwargs)
        if on_device and name not in CROSSING:
            for tensor in _tensors(result):
                _storage(tensor).on_device = True
        return result

    def _wait(self, name: str) -> None:
        if not self.may_wait:
            raise RuntimeError(f"{name} is a synchronizing CUDA operation")
        self.host_reads += 1

    def _cross(self, from_device: bool, to_device: bool, non_blocking: bool) -> None:
        if from_device != to_device and not (to_device and non_blocking and self.may_wait):
            self._wait("a copy between the host and the GPU")

    def _check_operands(self, name: str, operands: list[Tensor]) -> None:
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become a NumPy array. Call .cpu() first.")
        if strays := [list(x.shape) for x in operands if x.ndim and not _on_device(x)]:
            raise RuntimeError(f"Mixed devices: {name} got tensors on the GPU, and on the CPU of the shapes {strays}.")

    def _check_index(self, tensor: Tensor, index: Any) -> None:
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, Tensor) and _on_device(part):
                if part.ndim and not _on_device(tensor):
                    raise RuntimeError("Mixed devices: a tensor on the CPU got an index on the GPU.")
                if part.dtype == torch.bool or not part.ndim:
                    self._wait("indexing by a mask or a scalar")
            elif _on_device(tensor) and (isinstance(part, list | range) or (torch.is_tensor(part) and part.ndim > 0)):
                self._wait("indexing from the host")

    def _move(self, name: str, tensor: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        copy, there = kwargs.pop("copy", False), _on_device(tensor)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*(("cpu",) if name == "cpu" else args), **kwargs)
        if like := _tensors(args):
            device = DEVICE if _on_device(like[0]) else device
        wanted = there if device is None else device == DEVICE
        self._cross(there, wanted, non_blocking)
        result = tensor.to(None if device == DEVICE else device, dtype, copy=copy or wanted != there)
        _storage(result).on_device = wanted
        return result


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same memory, and runs none of the Python around them."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self) -> None:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            for func, args, kwargs, result in self.operations:
                for recorded, fresh in zip(_tensors(result), _tensors(func(*args, **kwargs)), strict=True):
                    if recorded.data_ptr() != fresh.data_ptr():
                        recorded.copy_(fresh)


def flex_attention(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Callable[..., Tensor] | None, block_mask: BlockMask, **options: Any
) -> Any:
    """Attention over the blocks that the mask's tables list. torch's own ignores them on a CPU, and has no gradient."""
    tokens = torch.arange(q.shape[2], device=q.device)

    def listed(counts: Any, columns: Any) -> Tensor:
        valid = torch.arange(columns.shape[3], device=q.device) < counts[0, 0, :, None]
        blocks = torch.zeros_like(valid).scatter(1, columns[0, 0].long(), valid)
        return blocks[tokens[:, None] // block_mask.BLOCK_SIZE[0], tokens // block_mask.BLOCK_SIZE[1]]

    mask_mod: Any = block_mask.mask_mod
    visible = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & mask_mod(0, 0, tokens[:, None], tokens)
    visible |= listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    with torch.autocast("cpu", enabled=False):
        keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1).float() for x in (k, v))
        scores = q.float() @ keys.mT * options["scale"]
        scores = score_mod(scores, 0, 0, tokens[:, None], tokens) if score_mod else scores
        scores = scores.masked_fill(~visible, -torch.inf)
        output = (scores.softmax(3) @ values).to(v.dtype)
        return (output, AuxOutput(lse=scores.logsumexp(3))) if options.get("return_aux") else output


DEVICES = Devices()


@contextmanager
def stand_in() -> Iterator[None]:
    """The process must have had TRITON_INTERPRET=1 when it imported Triton, and must see no GPU."""
    compute_dtype = ranks.compute_dtype
    replacements: dict[str, Any] = {
        "common.ranks.device": lambda: DEVICE,
        "common.ranks.platform": lambda where=None: "cuda",
        "common.ranks.compute_dtype": lambda precision: compute_dtype("bfloat16" if precision == "auto" else precision),
        "common.fast.cpu.linear.ENABLED": False,
        "common.fast.cpu.native.library": lambda: None,
        "common.fast.attention._compiled_flex": lambda: flex_attention,
        "common.fast.graphs.LEAST_ROWS": 8,  # the interpreter takes as long for a row of padding as for any other
        "torch.cuda.CUDAGraph": Graph,
        "torch.cuda.graph": lambda graph, **_: graph,
        "torch.cuda.graph_pool_handle": lambda: None,
        "torch.cuda.current_stream": lambda: None,
        "torch.cuda.stream": nullcontext,
        "torch.cuda.set_sync_debug_mode": lambda mode: setattr(DEVICES, "may_wait", mode != "error"),
        "torch.distributed.fsdp._fully_shard._fully_shard._get_device_from_mesh": lambda mesh: DEVICE,
    }
    if find_spec("triton"):
        from benchmark.gpu import interpreter

        replacements |= interpreter.REPLACEMENTS
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        with torch.compiler.set_stance("force_eager"), DEVICES:
            yield
