"""The timings of speed.py that can wait until the other stages have run: LoRA, --compile and a larger model."""

from functools import partial

from benchmark.gpu.speed import SHAPES, checks, decoding, step
from benchmark.gpu.stage import Check

CHECKS: dict[str, Check] = {f"decoding with LoRA, {SHAPES[0]}": partial(decoding, SHAPES[0], lora_rank=16)}
CHECKS |= {f"a step with --compile, {shape}": partial(step, shape, compiled=True) for shape in SHAPES}
CHECKS |= checks(SHAPES[1])
