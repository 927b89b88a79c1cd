"""One stage's process, which `benchmark.gpu` starts with the words STAGE FOLDER [PART OF A CHECK'S NAME ...].

A stage is a module with `CHECKS`, by name. A check gets an empty folder and a dict for its figures, and raises to fail.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from unittest import SkipTest

import torch
import transformers

from benchmark.gpu import rehearsal
from common import ranks
from common.errors import brief
from common.run import files

REHEARSAL = not torch.cuda.is_available()
# On a GPU its absence is a failure, but a CPU build of torch comes without it.
EXPECT_TRITON = not REHEARSAL or find_spec("triton") is not None

Check = Callable[[Path, dict[str, Any]], None]


def best_precision() -> Literal["float32", "bfloat16"]:
    """What `--precision auto` means on this card."""
    return "bfloat16" if ranks.compute_dtype("auto") == torch.bfloat16 else "float32"


def skip_without(precision: str) -> None:
    if precision not in ("float32", best_precision()):
        raise SkipTest(f"this card has no {precision}")


@contextmanager
def as_a_rank() -> Iterator[None]:
    transformers.utils.logging.disable_progress_bar()
    # FlexAttention's way of saying that it fell back to a dense table of scores.
    warnings.filterwarnings("error", "flex_attention called without torch.compile")
    ranks.start()
    with rehearsal.stand_in() if REHEARSAL else nullcontext():
        yield
    torch.distributed.destroy_process_group()


def attempt(check: Check, scratch: Path) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    try:
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            check(Path(folder), figures)
    except SkipTest as reason:
        return {"status": "skipped", "figures": figures, "reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "figures": figures, "reason": f"{type(error).__name__}: {brief(error)}"}
    return {"status": "passed", "figures": figures}


def main(stage: str, scratch: Path, only: list[str]) -> None:
    checks: dict[str, Check] = importlib.import_module(f"benchmark.gpu.{stage}").CHECKS
    names = [name for name in checks if not only or any(part in name for part in only)]
    results = {name: {"status": "unfinished", "figures": {}} for name in names}

    def save() -> None:
        files.draft_of(scratch / "checks.json").write_text(json.dumps(results))
        files.publish(scratch / "checks.json")

    save()
    with as_a_rank():
        for name in names:
            print(f"\n=== {name}")
            results[name] = attempt(checks[name], scratch)
            print(results[name])  # the log keeps this even if the whole command is killed
            save()


if __name__ == "__main__":
    # When the command that started this process group ends, the input closes. A thread could not act in every hang.
    subprocess.Popen(["sh", "-c", f"read line; kill -s KILL -- -{os.getpid()}"])
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
