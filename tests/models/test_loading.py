"""Loading a layer at a time, quantised checkpoints, LoRA's targets, and the memory that a run announces."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assert_naive_gradient, assert_same_run
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from benchmark import size, tiny, tiny_configs
from benchmark.runs import metrics, train, weights
from common import Tokenizer
from common.errors import UserError
from common.models import loader
from common.models.loader import Source
from common.policy import Policy, Settings
from common.run import memory


def policy_of(folder, **settings):
    torch.manual_seed(0)
    return Policy(Tokenizer(Source(folder)), Settings(longest=20, **settings))


@pytest.mark.parametrize(("name", "rank"), [("llama", 0), ("qwen3_moe", 2), ("t5", 0)])
def test_a_model_that_is_read_in_stages_is_the_same_model(tmp_path, name, rank):
    folder = tiny.build(name, tmp_path, dtype=torch.bfloat16, num_hidden_layers=4)
    whole, staged = (policy_of(folder, lora_rank=rank, lora_targets=(), sharded=on) for on in (False, True))
    unread = [block for block in staged.blocks() if any(weight.is_meta for weight in block.parameters())]
    assert len(unread) >= 2
    with pytest.raises(UserError, match="never read"):
        _ = staged.fingerprint
    for block in unread:
        staged.loaded(block)
    torch.testing.assert_close(staged.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert staged.fingerprint == whole.fingerprint and staged.fast == whole.fast
    assert [w.requires_grad for w in staged.parameters()] == [w.requires_grad for w in whole.parameters()]


def test_a_reference_is_never_whole_in_float32(model, monkeypatch):
    policy = policy_of(model("qwen2"), precision="bfloat16")
    monkeypatch.delattr(loader, "load")
    matrices = {name: w.dtype for name, w in policy.reference().named_parameters() if w.ndim == 2}
    assert matrices.pop("model.model.embed_tokens.weight") == torch.float32
    assert set(matrices.values()) == {torch.bfloat16}


def test_a_quantised_checkpoint_trains_only_under_an_adapter(small, model, tmp_path):
    loader.load(Source(model()), torch.float32).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    for options, message in ({}, "Pass --lora-rank"), ({"lora_rank": 2, "parallel": "fsdp"}, "cannot be sharded"):
        with pytest.raises(UserError, match=f"already quantised.*{message}"):
            train("grpo", **small("grpo", model=str(tmp_path), **options))
    run = train("grpo", **small("grpo", model=str(tmp_path), lora_rank=2))
    assert load_file(run / "model/adapter_model.safetensors")


@pytest.mark.parametrize("sharded", [False, True])
def test_mxfp4_experts_are_unpacked(tmp_path, sharded):
    folder = Path(tiny.build("gpt_oss", tmp_path, intermediate_size=32))
    state = load_file(folder / "model.safetensors")
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, outputs = state.pop(name).shape
        state[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0x22, dtype=torch.uint8)  # each 1.0
        state[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 4, dtype=torch.uint8)
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    policy = policy_of(str(folder), sharded=sharded)
    weight = policy.loaded(policy.layers[1]).mlp.experts.down_proj
    assert policy.fast and weight.requires_grad and weight.dtype == torch.float32 and (weight == 2**-4).all()


def test_fp8_weights_are_unpacked_even_where_their_kernels_could_run(tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on an H100
    folder = Path(tiny.build("qwen2", tmp_path))
    state = load_file(folder / "model.safetensors")
    for name in [name for name in state if name.endswith("proj.weight")]:
        state[f"{name}_scale_inv"] = torch.full([size // 16 for size in state[name].shape], 2.0**-6)
        state[name] = torch.full_like(state[name], 2).to(torch.float8_e4m3fn)
    save_file(state, folder / "model.safetensors")
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fp8))
    sampler = policy_of(str(folder), lora_rank=2).sampler
    with sampler.current_weights():
        assert (sampler.model.model.layers[1].mlp.up_proj.weight == 2**-5).all()


def test_four_bit_codes_in_a_floating_type_are_not_rounded_for_sampling(small, model, tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)
    transformers.AutoModelForCausalLM.from_pretrained(model(), quantization_config=config).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert metrics(train("grpo", **small("grpo", model=str(tmp_path), lora_rank=2, steps=1)))[0]["sampler_gap"] < 0.02


def test_experts_are_said_to_stay_unquantised_and_sample_by_grouped_products(model, capsys):
    policy = policy_of(model("qwen3_moe"), lora_rank=2, lora_targets=(), load_in_4bit=True)
    assert "cannot quantise the experts" in capsys.readouterr().out
    with policy.sampler.current_weights():
        assert policy.sampler.model.config._experts_implementation == "grouped_mm"


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_lora_targets(small, name):
    flags = small("grpo", name, lora_rank=2, lora_targets=("q_proj", "mlp.down_proj"))
    adapted = weights(train("grpo", **flags), 2)
    assert {key.split(".")[-4] for key in adapted} == {"q_proj", "down_proj"} and len(adapted) == 8
    assert_naive_gradient("grpo", flags)


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [("llama", "query", "no module query.*q_proj"), ("mamba", "dt_proj", "past any"), ("llama", "mlp", "cannot adapt")],
)
def test_targets_that_cannot_work_are_named(small, name, target, message):
    with pytest.raises(UserError, match=message):
        train("grpo", **small("grpo", name, lora_rank=2, lora_targets=(target,)))


def test_a_released_run_resumes_with_the_targets_that_it_had(small):
    flags = small("grpo", "qwen3_moe", lora_rank=2, steps=3)
    run = train("released.grpo", **flags)
    whole = shutil.copytree(run, f"{run}-whole")
    assert any(".experts." in key for key in weights(run, 1))
    for steps in (2, 3):  # the second resume finds the targets on record
        for later in range(steps, 4):
            shutil.rmtree(run / f"checkpoints/step-{later:06d}", ignore_errors=True)
        train("grpo", **flags | {"steps": steps}, resume=True)
    assert_same_run(run, whole, 3)


def test_the_memory_that_is_announced_is_what_the_tensors_take(small, monkeypatch, capsys):
    monkeypatch.setattr(memory, "GIB", 2**10)
    run = train("grpo", **small("grpo", steps=1, precision="bfloat16"))
    kib = sum(weight.nbytes for weight in weights(run, 1).values()) / 2**10
    printed = capsys.readouterr().out
    assert f"weights {kib:.1f}, gradients {kib:.1f}, optimizer {2 * kib:.1f}" in printed
    assert f"sampling {kib / 2:.1f}" in printed and "unlikely to fit" not in printed

    monkeypatch.setattr(memory, "device_bytes", lambda: 4 * kib * 2**10)
    train("grpo", **small("grpo", steps=0))
    assert "unlikely to fit. These help: --lora-rank 16" in capsys.readouterr().out


def test_a_reward_model_counts_in_that_memory(small, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory, "GIB", 2**10)
    judge = transformers.LlamaForSequenceClassification(
        transformers.LlamaConfig(**tiny_configs.ATTENTION, num_labels=1)
    )
    for part in judge, tiny.make_tokenizer():
        part.save_pretrained(tmp_path)
    train("grpo", **small("grpo", steps=0, kl_coef=0.0, reward=f"model:{tmp_path}"))
    assert f"frozen models {4 * judge.num_parameters() / 2**10:.1f}," in capsys.readouterr().out


def test_the_manuals_table_is_the_functions(tmp_path, monkeypatch):
    monkeypatch.setattr(size, "SIZES", {"0.5B": size.SIZES["0.5B"]})
    (row,) = size.memory_table(tmp_path)
    assert " | ".join(row) in (size.ROOT / "docs/scaling.md").read_text()
    assert float(row[1].split(",")[0]) == pytest.approx(494e6 * 16 / 2**30 + (358e6 * 2 + 136e6 * 4) / 2**30, abs=0.1)
