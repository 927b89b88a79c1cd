"""The sampler's CUDA branches, rehearsed: a step is safe to replay, and kernels that fail cost one line."""

from array import array
from importlib import import_module

import pytest
import torch
from support import FAST, assert_naive_gradient, function, load_policy
from torch.utils._pytree import tree_map

from benchmark.gpu import rehearsal
from benchmark.gpu.rehearsal import DEVICE
from benchmark.lab.runs import metrics, rollouts, train
from common.episodes import Episode, Prompt
from common.fast import graphs, paged, runner

SHORT = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 3, "kl_coef": 0.0}


def trace(step):
    """Each operation with its constants, and each tensor's shape and address: absolute, unless the step made it."""
    with rehearsal.Graph() as graph:
        step()
    made = {}

    def describe(x):
        if not torch.is_tensor(x):
            return x
        address = x.untyped_storage().data_ptr()
        return made.get(address, address), x.storage_offset(), x.shape, x.stride(), x.dtype

    lines = []
    for operation, inputs, options, result in graph.operations:
        lines.append((operation, tree_map(describe, (inputs, options))))
        read = {x.untyped_storage().data_ptr() for x in rehearsal._tensors(inputs)}
        for x in rehearsal._tensors(result):
            if x.untyped_storage().data_ptr() not in read:
                made[x.untyped_storage().data_ptr()] = f"result {len(made)}"
    return lines


@pytest.mark.parametrize("name", [name for name in FAST if name != "mixtral"])  # its experts need bfloat16 and Hopper
@pytest.mark.slow
def test_a_step_has_the_same_operations_shapes_and_addresses_for_any_rows_and_reads_nothing(gpu, model, name):
    policy = load_policy(model(name), longest=9, precision="bfloat16").to(DEVICE)
    batches = [(9, 0, 3, array("q", [1]))], [(12, 30, 5, array("q", [3, 1, 2]))]
    with policy.sampler.current_weights():
        engine, table = policy.sampler, torch.zeros(64, dtype=torch.long, device=DEVICE)
        for (episode,), _, _ in engine.decode([Episode(Prompt([9] * 50))], 1, 1):
            episode.append(9, 0.0)
        cache = engine._kept[0].cache
        traces = []
        table[: len(numbers := paged.page_table(batches[0]))].copy_(numbers)
        runner.forward(engine.model, cache, engine.kernels, 1, table)  # the kernels' trial
        for tokens in batches:
            table[: len(numbers := paged.page_table(tokens))].copy_(numbers)
            reads = rehearsal.DEVICES.host_reads
            traces.append(trace(lambda: runner.forward(engine.model, cache, engine.kernels, 1, table)))
            assert rehearsal.DEVICES.host_reads == reads
    assert engine.kernels.passing
    assert traces[0] == traces[1] and sum("launch" in str(line[0]) for line in traces[0]) >= 6


@pytest.mark.slow
def test_graphs_follow_the_rows_and_a_cache_that_grows(quick_gpu, light, monkeypatch):
    options = {"steps": 1, "group_size": 3, "max_new_tokens": 19, "temperature": 3.0, "sample_rows": 9, "kl_coef": 0.0}
    options |= {"turns": True, "max_turns": 2, "reward": function("constant")}
    captures, capture = [], graphs._capture
    monkeypatch.setattr(graphs, "_capture", lambda step, pool: captures.append(step.args) or capture(step, pool))
    monkeypatch.setattr(runner, "ROOM", 1)
    monkeypatch.setattr(graphs, "PATIENCE", 2)
    graphed = train("grpo", **light("grpo", **options))
    assert {rows for *_, rows, _ in captures} == {8, 16} and len(captures) > 3
    assert rollouts(graphed) == rollouts(train("grpo", **light("grpo", fast_path=False, **options)))


@pytest.mark.parametrize("kernel", ["pointwise.gate", "paged.attend"])
def test_a_wrong_kernel_is_found_at_its_first_call_and_costs_one_line(quick_gpu, light, monkeypatch, capsys, kernel):
    file, name = kernel.split(".")
    right = getattr(module := import_module(f"common.fast.triton.{file}"), name)
    monkeypatch.setattr(module, name, lambda *inputs: 1.1 * right(*inputs))
    run = train("grpo", **light("grpo", **SHORT | {"steps": 2}))
    assert capsys.readouterr().out.count(f"because {kernel} failed: it differs") == 1
    assert max(row["sampler_gap"] for row in metrics(run)) < 1e-4


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.slow
def test_an_adapter_is_merged_for_sampling_alone_if_there_is_room(quick_gpu, small, monkeypatch, capsys, room):
    monkeypatch.setattr("common.fast.engine.free_memory", lambda: 2**30 * room)
    monkeypatch.setattr("common.fast.engine.Engine._capacity", lambda *_: 99)
    flags = small("grpo", lora_rank=2, learning_rate=0.05, **SHORT | {"steps": 2, "kl_coef": 0.3})
    last = metrics(train("grpo", **flags))[-1]
    assert capsys.readouterr().out.count("no room for a copy") == (not room)
    assert last["sampler_gap"] < 1e-4 < 0.01 < last["kl"]
    assert_naive_gradient("grpo", flags)


@pytest.mark.parametrize(
    ("name", "fused"),
    [("qwen3", {"rms_norm", "rotary", "gate"}), ("gemma3", {"rms_norm", "rotary"}), ("gpt_oss", set()), ("phi", set())],
)
def test_only_the_listed_model_types_are_fused(quick_gpu, model, name, fused):
    policy = load_policy(model(name), longest=9, images=False).to(DEVICE)
    with policy.sampler.current_weights():
        next(policy.sampler.decode([Episode(Prompt([9, 10]))], 1, 1))
    kernels = policy.sampler.kernels
    assert kernels.passing and {kind[0].removeprefix("pointwise.") for kind in kernels.checked} == fused


def test_rows_that_dwindle_from_64_need_only_one_graph():
    assert {graphs.padded_rows(rows) for rows in range(1, 65)} == {64}
