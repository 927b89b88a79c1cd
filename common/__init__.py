"""The mechanics under the four scripts: data, rewards, models and files. It has no algorithm and no flag.

The core is all that a plain run imports: GRPO on JSONL, with your own reward. To follow a step, read these four.
docs/step.md walks through one.

    episodes.py   the records that flow through a step
    task.py       prompts in, rewards out
    policy.py     episodes in, log-probabilities out
    ranks.py      the processes

The rest of the core supports them. In this list, each imports only from the lines below it and the names to its right.

    run/                                command line, metrics, logs, checkpoints, export
    task.py  policy.py
    data/  rewards/  sampling/          JSONL to prompts; calling rewards; seeded draws and the KV-cache loop
    chat/  models/  kernels/            text to tokens and back; loading and batches; log-probabilities
    parts.py  flags.py  console.py  episodes.py  ranks.py  interrupts.py  errors.py

These are optional. You can skip or delete each one, and a run that does not ask for it stays the same.

    fast/               speed, for all runs without --no-fast-path. A script passes it in
    extras/agents/      --tools and --env. A new parser of tool calls goes in calls.py
    extras/answers/     built-in rewards and tasks, and answer checking. A new built-in reward goes in rewards.py
    extras/formats/     all data but plain JSONL. A new kind of file goes in files.py, and of row in shapes.py
    extras/offline/     gpo.py's scored completions and demonstrations

The core imports extras/ only in parts.py. Your own reward needs no change here: pass `--reward file.py:function`.

Scripts and forks may use the files of this folder, `fast.path.FastPath`, and the names below. The rest is private.
"""

# ruff: noqa: F401
from typing import TYPE_CHECKING, Any

from common import parts, ranks
from common.chat.tokenizer import Tokenizer
from common.models.batches import Batch
from common.ranks import check_sharding
from common.run.cli import launch
from common.run.evaluation import held_out_sets
from common.run.export import check_merge
from common.run.lifecycle import Run
from common.run.memory import fit_to_memory
from common.run.metrics import Meter, timed
from common.sampling.draws import draw, random_numbers

if TYPE_CHECKING:
    from common.extras.offline import Group, OfflineTask
else:

    def __getattr__(name: str) -> Any:
        """gpo.py asks for its part by importing these names."""
        if name in ("Group", "OfflineTask"):
            return getattr(parts.offline(), name)
        raise AttributeError(f"module 'common' has no attribute {name!r}")
