"""The mechanics under the four scripts: data, rewards, models and files. It has no algorithm and no flag.

To follow a step, read these four. docs/step.md walks through one.

    episodes.py   the records that flow through a step
    task.py       prompts in, rewards out
    policy.py     episodes in, log-probabilities out
    ranks.py      the processes

The other modules support them. In this list, each imports only from the lines below it and the names to its right.

    fast/                               code that only makes a run faster; a script passes it in
    run/                                command line, metrics, logs, checkpoints, export
    task.py  policy.py
    data/  rewards/  sampling/          files to prompts; reward functions; seeded draws and the KV-cache loop
    chat/  models/  kernels/            text to tokens and back; loading and batches; log-probabilities
    flags.py  console.py  episodes.py  ranks.py  interrupts.py  errors.py

Scripts and forks may use the files of this folder, `fast.path.FastPath`, and the names below. The rest is private.
"""

# ruff: noqa: F401
from common import ranks
from common.chat.tokenizer import Tokenizer
from common.extras.offline.groups import Group, OfflineTask
from common.models.batches import Batch
from common.ranks import check_sharding
from common.run.cli import launch
from common.run.evaluation import held_out_sets
from common.run.export import check_merge
from common.run.lifecycle import Run
from common.run.memory import fit_to_memory
from common.run.metrics import Meter, timed
from common.sampling.draws import draw, random_numbers
