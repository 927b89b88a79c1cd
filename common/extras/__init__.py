"""Optional parts. The core reaches them through common/parts.py, and none imports another. Each can be deleted.

agents/     tools, environments and turns. A parser of tool calls goes in calls.py
answers/    the built-in rewards (rewards.py), how they check an answer, and the built-in tasks
formats/    files other than JSONL (files.py), and rows in the shapes of well-known data sets (shapes.py)
offline/    gpo.py's scored completions and demonstrations
turns.py    what a chat template writes for a turn and between two, for agents/ and offline/
"""
