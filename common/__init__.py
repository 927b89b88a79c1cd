"""The mechanics under the four scripts: data, rewards, models and files. It has no algorithm and no flag.

The core is all that GRPO needs for plain JSONL and a reward of your own, which you pass as `--reward file.py:function`.
To follow a step, read these four files. docs/step.md walks through one.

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

The other folders are optional: delete one, and a run that does not ask for it stays the same. A script passes fast/ in,
and parts.py loads each part of extras/ when it is asked for.

    fast/               On by default. Without it, a run is only slower.
    extras/agents/      For --tools, --env, and models with channels, such as gpt-oss.
                        A new parser of tool calls goes in `SYNTAXES`, in its calls.py.
    extras/answers/     For a built-in reward or task, and a reward that takes `gold_answer`. Also, under any reward,
                        for a gold cell that may need parsing, such as a list or a text with ####.
                        A new built-in reward goes in `REWARDS`, in its rewards.py.
                        A new built-in task goes in `TASKS`, in its tasks.py, and the task's name in parts.py.
    extras/formats/     For other files than JSONL, and for rows that look like instructions, choices or transcripts.
                        A new kind of file goes in its files.py. A new shape of row goes in its shapes.py, and the
                        sign by which to know it in `columns_class`, in data/columns.py.
    extras/offline/     For gpo.py's scored completions and demonstrations. It shares extras/turns.py with agents/.

Scripts and forks may use the four files above, flags.py, console.py, errors.py, `fast.path.FastPath`, and the names
below. The rest is private.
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
