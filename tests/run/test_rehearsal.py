"""The CUDA branches on the CPU: that the stand-ins catch what a GPU would, and what they then show of our code."""

import shutil
from contextlib import nullcontext

import pytest
import torch
from support import assert_naive_gradient, function, load_policy

from benchmark.gpu import rehearsal, scripts, speed
from benchmark.gpu.rehearsal import DEVICE
from benchmark.lab.runs import metrics, train
from benchmark.lib import tiny
from common.errors import UserError
from common.fast import attention, graphs
from common.fast.packing import merge
from common.kernels.trial import Trial


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x.exp()[1:], torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.cpu() * x,
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: x.numpy(),
    ],
)
def test_mixed_devices_fail(gpu, mistake):
    with pytest.raises((RuntimeError, TypeError), match="GPU"):
        mistake(torch.ones(3).to(DEVICE))


def test_what_cuda_allows_passes_and_its_waits_are_counted(gpu):
    x, before = torch.ones(3, device=DEVICE), rehearsal.DEVICES.host_reads
    y = x * torch.tensor(2.0) + torch.arange(3, device=x.device)
    assert rehearsal.DEVICES.host_reads == before
    assert y[torch.tensor([2])].tolist() == [4]
    assert rehearsal.DEVICES.host_reads == before + 2


def test_a_graph_that_would_replay_wrongly_is_not_used(gpu, capsys):
    x, calls = torch.ones(3, device=DEVICE), []

    def step():
        calls.append(1)
        return x * len(calls)  # a graph keeps the number that it was captured with

    assert graphs.replayable(step, Trial()) is step
    assert "differs from the plain step" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mixtral", "gpt_oss", "mamba", "t5", "idefics3", "qwen2_vl"])
def test_other_kinds_of_model_mix_no_devices(quick_gpu, small, capsys, name):
    prompts = 4 if name in tiny.PICTURES else 2
    flags = small("grpo", name, prompts_per_step=prompts, group_size=2, max_new_tokens=2)
    train("grpo", **flags)
    assert "trial pass" not in (printed := capsys.readouterr().out) and "without a cache" not in printed
    assert_naive_gradient("grpo", flags)


def test_the_probe_computes_on_the_device_with_one_layer_there_at_a_time(gpu, model):
    seen, layers = set(), []

    def watch(module, inputs):
        if type(module).__name__ == "LlamaModel":
            layers[:] = module.layers
        if type(module).__name__ == "LlamaMLP":
            seen.add((inputs[0].device, sum(layer.mlp.up_proj.weight.device == DEVICE for layer in layers)))

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        policy = load_policy(model(), longest=20)
    assert seen == {(DEVICE, 1)}
    assert policy.fast and DEVICE not in {weight.device for weight in policy.parameters()}


def test_a_model_that_reads_the_device_samples_without_a_graph(quick_gpu, light, tmp_path, capsys):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    options = {"model": tiny.build("llama", tmp_path, rope_parameters=rope), "steps": 1, "kl_coef": 0.0}
    options |= {"sample_rows": 8, "reward": function("constant")}
    run = train("grpo", **light("grpo", max_new_tokens=3, **options))
    assert capsys.readouterr().out.count("uses no CUDA graph") == 1
    assert metrics(run)[0]["sampler_gap"] < 1e-4


def test_the_cap_reaches_flex_attention_as_a_constant(monkeypatch):
    """As a value that may vary, it would be read from a tensor inside the kernel, which does not compile."""
    traced = []

    def backend(graph, _):
        traced.append(graph.print_readable(print_output=False))
        return graph

    monkeypatch.setattr(
        attention, "flex_attention", torch.compile(attention.flex_attention, backend=backend, dynamic=True)
    )
    ends = merge([[0] * 200]).ends
    attention.PackedLayout(ends, ends.device)._sparse(*torch.randn(3, 1, 2, 200, 16), 0.25, 1.5, None, None)
    assert "1.5" in traced[0] and ".item()" not in traced[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "replacement", "message"),
    [
        ("common.fast.attention.PackedLayout._block_mask", lambda *_: None, "fell back from FlexAttention"),
        ("common.fast.path.FastPath.try_to_admit", lambda *_: "no", "fell back to the padded path"),
        ("gpo.group_advantages", lambda rewards: rewards - rewards.mean(), "gradient_error is over"),
        ("common.run.checkpoints.load", lambda *_: {}, "resume_error is over"),
    ],
    ids=["attention", "path", "gradient", "resume"],
)
def test_the_gpu_check_fails_on_a_fault(quick_gpu, monkeypatch, tmp_path, target, replacement, message):
    monkeypatch.setattr(target, replacement)
    monkeypatch.setattr(scripts, "EXPECT_TRITON", False)
    with pytest.raises(UserError, match=message):
        scripts.CHECKS["gpo.py"](tmp_path, {})


@pytest.mark.slow
def test_the_gpu_check_fails_on_a_graph_that_is_refused(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(graphs, "_capture", lambda step, pool: lambda: 0 * step())
    with pytest.raises(UserError, match="fell back from its CUDA graph"):
        scripts.CHECKS["grpo.py"](tmp_path, {})


@pytest.mark.parametrize("name", ["reward model", "experts"])
@pytest.mark.slow
def test_the_checks_of_precision_pass(gpu, tmp_path, name):
    """They raise if a weight is multiplied in float32. The rest of the rehearsal's part is in test_gpu.py."""
    scripts.CHECKS[name](tmp_path, {})


@pytest.mark.slow
def test_the_launches_and_host_reads_of_a_token_under_lora(gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(speed.random_model.SHAPES, "toy", ("qwen2", 0, 0, 0, 3, 4, 2))
    monkeypatch.setattr(speed, "PROMPT_TOKENS", 8)
    monkeypatch.setattr(speed, "TIMED", False)
    speed.decoding("toy", tmp_path / "check", counts := {}, lora_rank=2)
    assert counts["host_reads_a_token"] == counts["replays_a_token"] == 1 and 0 < counts["launches_outside"] <= 40
    assert 3 * 7 < counts["launches_in_graph"] <= 3 * 20


def test_the_speed_stages_timed_lines(quick_gpu, monkeypatch, tmp_path):
    """With a clock that ticks once a token, and limits of one byte and one FLOP a second."""
    monkeypatch.setitem(speed.random_model.SHAPES, "toy", ("qwen3", 0, 0, 0, 1, 4, 2))
    sizes = {"TIMED": True, "ROWS": (16,), "PROMPT_TOKENS": 8, "DECODED": 2, "PROMPTS": 1, "WORDS": 2, "NEW_TOKENS": 2}
    sizes["STEP_GIB"] = {"toy": 0}
    limits = {"_bandwidth": lambda: 1, "matmul_limit": lambda: 1, "_seconds": lambda work: work.args[-1]}
    for name, value in (sizes | limits).items():
        monkeypatch.setattr(speed, name, value)
    figures, folder = {}, tmp_path / "check"
    folder.mkdir()
    speed.decoding("toy", folder, figures)
    with pytest.raises(UserError, match="fell back"):  # `quick_gpu` puts plain torch in the place of the kernels
        speed.step("toy", folder, {})
    shutil.rmtree(folder / "run")
    monkeypatch.setattr(speed, "no_fallback", nullcontext)
    speed.step("toy", folder, figures)
    weights = sum(weight.numel() for weight in scripts.naive.load(tmp_path / "toy").parameters())
    cached = (2 * 8 + 16 * 1) * 2 * 2 * 4  # tokens, keys and values, heads, head size
    assert (figures["ms_at_16_rows"], figures["floor_at_16_rows"]) == (1000, 1000 * 2 * (weights + cached))
    assert {"seconds", "peak_gib", "training_share"} <= figures.keys()
