"""Loading a layer at a time, quantised checkpoints, LoRA's targets, and references."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assert_naive_gradient, load_policy
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from benchmark.lab import naive
from benchmark.lab.runs import metrics, train, weights
from benchmark.lib import tiny
from common.episodes import Episode, Prompt
from common.errors import UserError
from common.models import loader
from common.models.loader import Source
from common.run.export import export


def policy_of(folder, **settings):
    torch.manual_seed(0)
    return load_policy(folder, longest=20, **settings)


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
    for layer in policy.layers:
        policy.loaded(layer)
    export(policy, tmp_path / "out")
    assert (load_file(tmp_path / "out/model.safetensors")["model.layers.1.mlp.experts.down_proj"] == 2**-4).all()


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


def test_four_bit_codes_in_a_floating_type_are_not_rounded_for_sampling(light, model, tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)
    transformers.AutoModelForCausalLM.from_pretrained(model(), quantization_config=config).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert metrics(train("grpo", **light("grpo", model=str(tmp_path), lora_rank=2, steps=1)))[0]["sampler_gap"] < 0.02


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


def rename(path, prefix):
    save_file({prefix + name: x for name, x in load_file(path).items()}, path, {"format": "pt"})


@pytest.mark.parametrize("sharded", [False, True])
def test_a_checkpoint_whose_weights_did_not_load_is_refused(tmp_path, sharded):
    rename(Path(tiny.build("llama", tmp_path), "model.safetensors"), "_orig_mod.")
    with pytest.raises(
        UserError, match=r"lacks \d+ of its weights, which would be random: .*model.embed_tokens.weight"
    ):
        policy_of(str(tmp_path), sharded=sharded)


def test_an_adapter_that_does_not_load_is_refused_with_the_cause(model, tmp_path):
    def save(name, vocabulary=None, **options):
        base = transformers.AutoModelForCausalLM.from_pretrained(model())
        base.resize_token_embeddings(vocabulary)
        peft.get_peft_model(base, peft.LoraConfig(r=4, **options)).save_pretrained(tmp_path / name)
        return tmp_path / name

    rename(save("prefixed") / "adapter_model.safetensors", "_orig_mod.")
    with pytest.raises(UserError, match="lacks 8 of its weights.*lora_A"):
        policy_of(str(tmp_path / "prefixed"), lora_rank=4)
    with pytest.raises(UserError, match=rf"\[60, 32\].*\[{len(tiny.VOCABULARY)}, 32\]"):
        policy_of(str(save("wider", 60, modules_to_save=["embed_tokens", "lm_head"])), lora_rank=4)


@pytest.mark.parametrize(("declared", "context"), [(64, 256), (256, 256), (512, 512)])
def test_yarn_extends_the_context(tmp_path, declared, context):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    transformers.LlamaConfig(max_position_embeddings=declared, rope_parameters=rope).save_pretrained(tmp_path)
    assert Source(str(tmp_path)).context == context


@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16"}, {"lora_rank": 2}], ids=str)
def test_a_moving_reference_is_the_policy_in_float32_and_follows_a_write(tmp_path, options):
    policy = policy_of(tiny.build("llama", tmp_path, dtype=torch.bfloat16), **options)
    reference = policy.reference(moving=True)
    torch.testing.assert_close(reference.state_dict(), policy.state_dict(), rtol=0, atol=0)
    episodes = [Episode(Prompt([9, 10]), ids=[11, 12], chosen=[True, True])]
    before = reference.log_probs(episodes)
    reference.load_state_dict({name: 2 * x for name, x in reference.state_dict().items()})
    assert not torch.equal(before, reference.log_probs(episodes))


@pytest.mark.parametrize(("name", "other"), [("llama", "bloom"), ("bloom", "granite")])
def test_any_model_gives_its_logits_for_the_policys_batch(model, name, other):
    policy = policy_of(model(name), lora_rank=2)
    for weight in policy.parameters():
        weight.data += 0.1 * weight.requires_grad
    episodes = [Episode(Prompt([9, 10]), ids=ids, chosen=[True] * len(ids)) for ids in ([11, 12, 13], [14], [11, 15])]
    (batch,) = policy.micro_batches(episodes)
    for scorer, folder in (policy.reference(), model(name)), (policy.frozen(Source(model(other))), model(other)):
        expected = [naive.load(folder)(torch.tensor([e.sequence])).logits[0, 1:-1] for e in batch.episodes]
        torch.testing.assert_close(scorer(batch, logits=True), torch.cat(expected), atol=1e-4, rtol=0)
    own = policy(batch, logits=True).log_softmax(1).gather(1, batch.targets[:, None])[:, 0]
    torch.testing.assert_close(own, policy(batch)[0])
