"""Optimizer state and carried values return as they were, or are refused."""

import copy
import math
import os
from array import array
from collections import Counter, deque
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import torch
from support import ROOT

from common.episodes import Episode, Prompt
from common.errors import UserError
from common.run import checkpoints

CARRIED = {"counts": {1: 2}, "pair": (1, "a"), "seen": {3}, "tally": Counter("aab"), "mean": [0.5, math.inf]}
# SparseAdam takes only sparse gradients, which no language model has here.
OPTIMIZERS = [name for name in sorted(torch.optim.__all__) if name[0].isupper()]
OPTIMIZERS = [name for name in OPTIMIZERS if name not in ("Optimizer", "SparseAdam")]


def trained(kind, steps, folder=None):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 3, bias=False), torch.randn(5, 4)
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(kind, {})
    optimizer = getattr(torch.optim, kind)(model.parameters(), **options)
    carried = checkpoints.load(folder, model, optimizer) if folder else None

    def loss():
        optimizer.zero_grad()
        (value := model(x).exp().sum()).backward()
        return value

    for _ in range(steps):
        optimizer.step(loss)
    return model, optimizer, carried


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_torch_optimizer_resumes(tmp_path, kind):
    checkpoints.save(tmp_path, *trained(kind, 2)[:2], {"step": 2}, keep=1)
    assert torch.equal(trained(kind, 2, tmp_path / "step-000002")[0].weight, trained(kind, 4)[0].weight)


def assert_carried(carried):
    assert torch.equal(carried["mine"].pop("tensor"), torch.arange(3.0))
    assert carried == {"mine": CARRIED}
    assert all(type(carried["mine"][name]) is type(value) for name, value in CARRIED.items())


def test_carried_values_return_as_they_were(tmp_path):
    state = {"step": 2, "carried": {"mine": copy.deepcopy(CARRIED) | {"tensor": torch.arange(3.0)}}}
    checkpoints.save(tmp_path, *trained("LBFGS", 2)[:2], state, keep=1)
    assert_carried(trained("LBFGS", 0, tmp_path / "step-000002")[2])


def test_a_stored_checkpoint_of_version_2_opens():
    """The test above wrote it."""
    folder, state = checkpoints.newest(ROOT / "tests/formats/2")
    assert state["format_version"] == 2
    model, _, carried = trained("LBFGS", 2, folder)
    assert_carried(carried)
    torch.testing.assert_close(model.weight, trained("LBFGS", 4)[0].weight, rtol=1e-3, atol=1e-3)


def moved_reference():
    reference = torch.nn.BatchNorm1d(3).requires_grad_(False)
    reference.weight.copy_(torch.arange(3.0))
    reference.num_batches_tracked += 7
    return reference


def test_a_stored_checkpoint_of_version_3_fills_its_module():
    """`checkpoints.save` wrote it from `trained("SGD", 1)` and `moved_reference()`."""
    folder, state = checkpoints.newest(ROOT / "tests/formats/3")
    assert state["format_version"] == 3
    reference = torch.nn.BatchNorm1d(3)
    checkpoints.load(folder, *trained("SGD", 0)[:2], {"reference": reference})
    torch.testing.assert_close(reference.state_dict(), moved_reference().state_dict(), rtol=0, atol=0)
    with pytest.raises(UserError, match="carried modules than this run has, such as modules/reference/bias"):
        trained("SGD", 0, folder)


def test_only_sound_checkpoints_count_as_kept(tmp_path):
    for step in (1, 2, 3):
        checkpoints.save(tmp_path, *trained("SGD", 1)[:2], {"step": step}, keep=3)
    damaged = tmp_path / "step-000002/__0_0.distcp"
    damaged.write_bytes(bytes(damaged.stat().st_size))
    checkpoints.save(tmp_path, *trained("SGD", 1)[:2], {"step": 4}, keep=3)
    assert list(checkpoints.step_folders(tmp_path)) == [4, 3, 1]


def test_an_episode_with_a_parquet_rows_values_can_be_carried(tmp_path):
    row = {"at": datetime(2020, 1, 2, tzinfo=UTC), "price": Decimal("1.5")}
    carried = {"mine": {"episodes": [Episode(Prompt(array("i", [1]), columns=row), reward=1.0)]}}
    checkpoints.save(tmp_path, *trained("SGD", 1)[:2], {"step": 1, "carried": carried}, keep=1)
    assert trained("SGD", 0, tmp_path / "step-000001")[2] == carried


@pytest.mark.parametrize(("value", "cause"), [(deque([1]), "deque"), (lambda: 1, "lambda"), ([range(3)], "range")])
def test_other_values_are_refused_before_anything_is_written(tmp_path, value, cause):
    with pytest.raises(UserError, match=f"cannot hold carried/mine/odd, because of .*{cause}"):
        checkpoints.save(tmp_path, *trained("SGD", 1)[:2], {"step": 1, "carried": {"mine": {"odd": value}}}, keep=1)
    assert not os.listdir(tmp_path)


def test_stored_values_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoints.save(tmp_path, *trained("LBFGS", 1)[:2], {"step": 1}, keep=1)
    torch.save(Payload(), tmp_path / "step-000001" / checkpoints.VALUES)
    with pytest.raises(UserError, match="Cannot load"):
        trained("LBFGS", 0, tmp_path / "step-000001")
    assert not (tmp_path / "ran").exists()
