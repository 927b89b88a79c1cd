"""members.json lists each release's attributes of the classes that a fork handles."""

import json
import sys
from pathlib import Path

from benchmark.runs import train


def has_every_member(flags, offline_flags):
    """Runs in a process that has not loaded the released names yet."""
    import common
    import grpo

    assert "common._released" not in sys.modules
    live = {}

    def note(frame, event, _):
        if event == "return" and frame.f_code.co_name in ("main", "update"):
            live.update({type(value).__name__: value for value in frame.f_locals.values()})

    sys.setprofile(note)
    train("gpo", **offline_flags)
    train("grpo", **flags)
    sys.setprofile(None)
    policy, episode = live["Policy"], live["Experience"].episodes[0]
    live |= {"Episode": episode, "Prompt": episode.prompt, "Tokenizer": policy.tokenizer, "Settings": policy.settings}
    live["Run"].signal = 15
    assert common.interrupts.received == 15 and live["Run"].first == 1 and episode.peek("ids") == episode.ids
    assert (policy.reading_budget, policy.cached, policy.block_sparse) == (policy.budget, True, False)
    assert policy.cache_bytes > 0 and "seed" in grpo.Run.origin.fixed_flags and live["Run"].origin.text
    for commit, classes in json.loads((Path(__file__).with_suffix(".json")).read_text()).items():
        missing = [(kind, x) for kind, names in classes.items() for x in names.split() if not hasattr(live[kind], x)]
        assert not missing, (commit, missing)
