"""What the server of processes.py does once for all its forks."""

import gc

import peft.tuners.lora.bnb  # noqa: F401, which peft would import with the first adapter
import processes
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import benchmark.claims.shared.measure  # noqa: F401
import benchmark.lib.preloaded  # noqa: F401
import common.task  # noqa: F401
from common.fast.cpu import native
from common.run import code

native.library()
code.local_modules(processes.ROOT / "grpo.py", "benchmark.lib.trials")  # each run of the check reads these imports
get_checkpoint_conversion_mapping("llama")  # the first call compiles a thousand regular expressions
gc.freeze()
gc.set_threshold(100_000)
