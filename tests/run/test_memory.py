"""What a run says of its device and its memory, and the micro-batch that it fits to a card."""

import re
import stat

import pytest
import torch
import transformers
from support import assert_naive_gradient, load_policy

import ppo
from benchmark import size
from benchmark.gpu.flags import Args
from benchmark.gpu.report import main, unusable_gpu
from benchmark.lab.runs import train, weights
from benchmark.lib import tiny, tiny_configs
from common import Tokenizer
from common.episodes import Episode, Prompt
from common.fast.path import FastPath
from common.policy import Settings
from common.run import memory


def test_the_memory_that_is_announced_is_what_the_tensors_take(small, monkeypatch, capsys):
    monkeypatch.setattr(memory, "GIB", 2**10)
    run = train("grpo", **small("grpo", steps=1, precision="bfloat16"))
    kib = sum(weight.nbytes for weight in weights(run, 1).values()) / 2**10
    printed = capsys.readouterr().out
    assert f"weights {kib:.1f}, gradients {kib:.1f}, optimizer {2 * kib:.1f}" in printed
    assert f"sampling {kib / 2:.1f}" in printed and "unlikely to fit" not in printed
    assert "Running on the CPU, in bfloat16." in printed

    monkeypatch.setattr(memory, "device_bytes", lambda: 4 * kib * 2**10)
    train("grpo", **small("grpo", steps=1))
    assert re.search("(?s)unlikely to fit.*--lora-rank 16", capsys.readouterr().out)
    train("grpo", **small("grpo", steps=0))
    assert "gradients 0.0, optimizer 0.0" in (printed := capsys.readouterr().out) and "unlikely" not in printed


def test_a_reward_model_counts_in_that_memory(light, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory, "GIB", 2**10)
    config = transformers.LlamaConfig(**tiny_configs.ATTENTION, num_labels=1)
    judge = transformers.LlamaForSequenceClassification(config)
    for part in judge, tiny.make_tokenizer():
        part.save_pretrained(tmp_path)
    train("grpo", **light("grpo", steps=0, kl_coef=0.0, reward=f"model:{tmp_path}"))
    assert f"frozen models {4 * judge.num_parameters() / 2**10:.1f}," in capsys.readouterr().out


def really_saved(policy, batch):
    """Every distinct storage that autograd keeps for the batch, but for the weights."""
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(id(x), x).detach(), lambda x: x):
        policy(batch)
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept.values()}
    own = {weight.untyped_storage().data_ptr() for weight in policy.parameters()}
    return sum(nbytes for address, nbytes in storages.items() if address not in own)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"precision": "bfloat16", "lora_rank": 2}),
        ("gemma3", {"precision": "bfloat16", "images": False}),
        ("qwen3_moe", {"precision": "float32"}),
        ("lfm2", {"precision": "float32"}),
        ("llama", {"precision": "bfloat16", "value_layers": 1}),  # which runs the model twice
    ],
)
def test_the_count_of_activations_is_within_a_fifth_of_what_autograd_saves(model, name, options):
    args = ppo.Args(value_layers=options.pop("value_layers", 0))
    policy = ppo.ActorCritic(Tokenizer(model(name)), Settings(fast_path=FastPath(), longest=120, **options), args)
    episodes = [Episode(Prompt([9 + i] * 20), ids=[*range(9, 49)] * 2, chosen=[True] * 80) for i in range(7)]
    (batch,) = policy.micro_batches(episodes)
    counted = memory.activation_bytes(policy) * batch.inputs["input_ids"].numel()
    assert counted == pytest.approx(really_saved(policy, batch), rel=0.2)


def test_the_default_micro_batch_follows_the_cards_total_memory(quick_gpu, model, monkeypatch, capsys):
    def budgets(tokens, **options):
        """On a card with room for this many tokens' activations."""
        policy = load_policy(model(), longest=600, longest_prompt=100, sharded=True, **options)
        reference = policy.reference()
        need = memory.needs(policy, [reference], policy.dtype, samples=True, shards=1)
        room = (need.training + tokens * memory.activation_bytes(policy)) / memory.USABLE
        monkeypatch.setattr(memory, "device_bytes", lambda: room)
        memory.fit_to_memory(policy, [reference], "fsdp", None, False)
        return {policy.budget, reference.budget}, re.findall("Warning: .*", capsys.readouterr().out)

    for room, budget in (5000, 4196), (21_000, 10_496), (100_000, 16_384):
        assert budgets(room) == ({budget}, [])
    assert budgets(1100) == ({1024}, [])
    budget, (warning,) = budgets(550)
    assert budget == {512} and "600 tokens" in warning and "Pass --activation-checkpointing" in warning
    budget, (warning,) = budgets(1100, micro_batch_tokens=2000)
    assert budget == {2000} and "Lower --micro-batch-tokens" in warning


def test_a_run_with_a_lowered_micro_batch_has_the_same_gradient(quick_gpu, small, monkeypatch, capsys):
    monkeypatch.setattr(memory, "TOKEN_STEP", 64)
    monkeypatch.setattr(memory, "tokens_that_fit", lambda *_: 100)
    train("gpo", **(flags := small("gpo")))
    assert "A micro-batch has up to 64 tokens" in capsys.readouterr().out
    assert_naive_gradient("gpo", flags)


def test_the_manuals_table_is_the_functions(tmp_path, monkeypatch):
    monkeypatch.setattr(size, "SIZES", {"0.5B": size.SIZES["0.5B"]})
    monkeypatch.setattr(size, "SETUPS", {"One GPU": {}})
    (row,) = size.memory_table(tmp_path)
    assert " | ".join(row) in (size.ROOT / "docs/scaling.md").read_text()
    policy, reference, temporary = 494e6 * 16, 358e6 * 2 + 136e6 * 4, 494e6 * 2 + 136e6 * 4
    assert float(re.search(r"holds ([\d.]+)", row[1])[1]) == pytest.approx(
        (policy + reference + temporary) / 2**30, abs=0.1
    )


def test_a_gpu_that_torch_cannot_use_is_named_unless_it_was_hidden(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA A10, 550.54'\n")
    tool.chmod(stat.S_IRWXU)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert unusable_gpu() is None  # the tests hide every GPU
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"cannot use this machine's GPU \(NVIDIA A10, driver 550.54"):
        main(Args(results=tmp_path), started=0)
    tool.write_text("#!/bin/sh\necho 'It could not communicate with the driver'\nexit 9\n")
    assert unusable_gpu() is None


def test_the_count_holds_for_long_rows_under_eager_attention(tmp_path):
    start = tiny.build("gemma2", tmp_path, max_position_embeddings=2048)
    policy = load_policy(start, longest=1025, fast_path=False)
    assert policy.model.config._attn_implementation == "eager"
    (batch,) = policy.micro_batches([Episode(Prompt([9]), ids=[10] * 1024, chosen=[True] * 1024)])
    assert memory.activation_bytes(policy) * 1024 == pytest.approx(really_saved(policy, batch), rel=0.1)
