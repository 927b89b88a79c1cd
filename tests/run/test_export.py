"""An export has its starting model's own files with new weights, and nothing private."""

import json
import re
import resource
import shutil
import textwrap
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from processes import as_main, fork
from safetensors.torch import load_file, save_file
from support import ROOT, command, contents, function

from benchmark import view
from benchmark.lab.runs import metrics, train, weights
from benchmark.lib import tiny
from benchmark.lib.files import read_jsonl
from common import Tokenizer
from common.errors import UserError
from common.models import loader
from common.policy import Policy, Settings
from common.run.export import export

KEPT = ["tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja"]
LEFT = ["README.md", "pytorch_model.bin", "pytorch_model.bin.index.json", "optimizer.pt", "trainer_state.json"]
LEFT += ["hf_token.txt", "train.json", "sft.py", "LICENSE_KEY"]
MOVER = """
import contextlib, os

def moves(completion_ids, **_):
    with contextlib.suppress(FileNotFoundError):
        os.rename({start!r}, {moved!r})
    return [sum(ids) % 7 for ids in completion_ids]
"""


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


@pytest.fixture
def start(model, tmp_path):
    """A folder as transformers 4 wrote it."""
    folder = Path(shutil.copytree(model(), tmp_path / "start"))
    config = {name: value for name, value in read(folder).items() if name not in ("rope_parameters", "dtype")}
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5, "torch_dtype": "bfloat16"}))
    tokenizer = read(folder, "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    for name in ("tokenizer.model", *LEFT):
        (folder / name).write_text("of the start")
    return folder


def policy_of(folder, options="", **settings):
    return Policy(Tokenizer(str(folder), processor_options=options), Settings(longest=9, **settings))


def exported(policy, folder, merge=False):
    export(policy, folder, merge_lora=merge)
    return folder


def test_the_starts_files_are_kept_as_they_were(start, tmp_path):
    whole = exported(policy_of(start), tmp_path / "whole")
    adapter = exported(policy_of(start, lora_rank=2), tmp_path / "adapter")
    merged = exported(policy_of(adapter, lora_rank=2), tmp_path / "merged", merge=True)
    for folder in whole, adapter, merged:
        assert {path.name for path in folder.iterdir() if path.read_bytes() == b"of the start"} <= {*KEPT}
        assert all((folder / name).read_bytes() == (start / name).read_bytes() for name in KEPT)
    assert not (adapter / "config.json").exists() and not (merged / "adapter_config.json").exists()
    for folder in whole, merged:
        assert read(folder) == read(start) | {"torch_dtype": "float32"}
        assert load_file(folder / "model.safetensors").keys() == load_file(start / "model.safetensors").keys()


def test_what_a_fork_changes_is_exported(start, tmp_path):
    policy = policy_of(start)
    policy.tokenizer.inner.add_tokens(["<plan>"])
    policy.model.resize_token_embeddings(256, mean_resizing=False)
    folder = exported(policy, tmp_path / "out")
    assert read(folder) == read(start) | {"torch_dtype": "float32", "vocab_size": 256}
    assert "<plan>" in transformers.AutoTokenizer.from_pretrained(folder).get_vocab()


def test_processor_options_are_exported(model, tmp_path):
    options = '{"image_seq_len": 9}'
    folder = exported(policy_of(model("idefics3"), options), tmp_path / "out")
    assert Tokenizer(str(folder)).processor.image_seq_len == 9
    assert read(model("idefics3"), "processor_config.json")["image_seq_len"] != 9
    assert read(folder, "tokenizer_config.json") == read(model("idefics3"), "tokenizer_config.json")


def test_a_start_that_has_gone_is_named(start, tmp_path):
    policy = policy_of(start)
    shutil.rmtree(start)
    with pytest.raises(UserError, match="start, whose files the export copies"):
        exported(policy, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_rounding_that_loses_the_update_is_measured_from_the_start(small, tmp_path, capsys):
    start = tiny.build("llama", tmp_path, dtype=torch.bfloat16, initializer_range=0.02)
    options = {"model": start, "kl_coef": 0.0, "export_dtype": "bfloat16", "resume": True}
    train("grpo", **small("grpo", **options, steps=1))
    assert "loses about" not in capsys.readouterr().out
    flags = small("grpo", **options, learning_rate=1e-5)
    train("grpo", **flags | {"steps": 1})
    run = train("grpo", **flags)
    before, rounded = (load_file(Path(folder, "model.safetensors")) for folder in (start, run / "model"))
    after = {name.removeprefix("model."): x for name, x in weights(run, 2).items()}
    true, kept = (torch.cat([(x[name].double() - before[name]).flatten() for name in before]) for x in (after, rounded))
    shown = re.findall(r"loses about (\d+)%", capsys.readouterr().out)[-1]
    assert int(shown) / 100 == pytest.approx(1 - float(kept @ true / (true @ true)), abs=0.006)


def test_rounding_a_merged_adapter_is_measured_too(light, tmp_path, capsys):
    start = tiny.build("llama", tmp_path, dtype=torch.bfloat16)
    options = {"lora_rank": 2, "merge_lora": True, "export_dtype": "bfloat16", "learning_rate": 1e-5}
    train("grpo", **light("grpo", model=start, steps=1, **options))
    assert "loses about" in capsys.readouterr().out


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_step_is_saved_when_its_start_has_moved_and_a_resume_exports_it(small, model, tmp_path, ranks):
    start, moved = shutil.copytree(model(), tmp_path / "start"), tmp_path / "moved"
    (tmp_path / "mover.py").write_text(MOVER.format(start=str(start), moved=str(moved)))
    flags = small("grpo", model=str(start), reward=f"{tmp_path}/mover.py:moves", steps=3, export_every=2, save_every=0)
    result = fork(partial(as_main, command("grpo", **flags)), ranks=ranks)
    assert result.returncode == 1 and "Traceback" not in result.stderr and "repo" not in result.stderr.lower()
    assert "has been moved or deleted" in result.stderr and "Step 2 is saved" in result.stderr
    expected = weights(flags["output_dir"], 2)["model.model.norm.weight"]
    run = train("grpo", **flags | {"model": str(moved), "resume": True})
    assert torch.equal(load_file(run / "models/step-000002/model.safetensors")["model.norm.weight"], expected)
    assert [row["step"] for row in metrics(run)] == [1, 2, 3]


def test_a_step_is_saved_whatever_makes_its_export_fail(light, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", lambda *_, **__: 1 / 0)
    flags = light("gpo", export_every=1)
    with pytest.raises(UserError, match="(?s)ZeroDivisionError.*Step 1 is saved"):
        train("gpo", **flags)
    assert weights(flags["output_dir"], 1)


def test_an_export_that_lacks_a_weight_is_an_error(start, tmp_path, monkeypatch):
    def lossy(model, state):
        return {name: x for name, x in state.items() if name != "model.norm.weight"}

    monkeypatch.setattr(transformers.modeling_utils, "revert_weight_conversion", lossy)
    with pytest.raises(UserError, match="The export would be incomplete"):
        exported(policy_of(start), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["start"]


def test_only_the_code_that_the_config_names_is_exported(start, tmp_path):
    (start / "config.json").write_text(json.dumps(read(start) | {"auto_map": {"AutoModel": "modeling_mine.Mine"}}))
    (start / "modeling_mine.py").write_text("from .layers import Layer\n")
    (start / "layers.py").write_text("class Layer: ...\n")
    folder = exported(policy_of(start), tmp_path / "out")
    assert {path.name for path in folder.glob("*.py")} == {"modeling_mine.py", "layers.py"}


def test_the_card_has_no_local_path_and_no_prompt_text_and_says_what_was_evaluated(light, data):
    options = {"system_prompt": "secret", "prompt": "hush {prompt}", "eval_dataset": data["text"], "eval_prompts": 3}
    flags = light("grpo", **options, steps=1, resume=True)
    train("grpo", **flags)
    card = (train("grpo", **flags | {"steps": 2, "reward": function("odd")}) / "model/README.md").read_text()
    assert not re.search(r'secret|hush|"[^"]*/[^"]*\.(py|jsonl)|"/', card)
    assert all(text in card for text in ('"text.jsonl"', '"functions.py:odd"', '"functions.py:varied"', '"constant"'))
    assert "covers 3 of the 5 usable rows" in card and "3 of its 3 prompts are in the training data" in card


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=str)
def test_greedy_generate_gives_the_evaluated_completions(light, start, data, options):
    shipped = {"repetition_penalty": 9.0, "min_new_tokens": 9, "no_repeat_ngram_size": 1, "num_beams": 2}
    shipped |= {} if options else {"bad_words_ids": [[i] for i in range(9, 30)], "forced_eos_token_id": 1}
    (start / "generation_config.json").write_text(json.dumps(read(start, "generation_config.json") | shipped))
    run = train("grpo", **light("grpo", model=str(start), eval_dataset=data["text"], eval_greedy=True, **options))
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32)
    # transformers loads an adapter with its base model's settings.
    settings = {"generation_config": transformers.GenerationConfig.from_pretrained(run / "model")} if options else {}
    for group in read_jsonl(run / "eval_rollouts.jsonl")[-5:]:
        prompt = torch.tensor([group["prompt_ids"]])
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=10, **settings)
        assert ids[:, prompt.shape[1] :].tolist() == group["completion_ids"]


def test_a_continued_adapter_keeps_its_own_alpha(light):
    adapter = str(train("grpo", **light("grpo", lora_rank=2, steps=1)) / "model")
    with pytest.raises(UserError, match="keeps its own alpha, 4"):
        train("grpo", **light("grpo", model=adapter, lora_rank=2, lora_alpha=64.0))


def test_a_checkpoint_that_cannot_be_written_leaves_the_model(light, model):
    flags, room = light("grpo"), int(1.2 * Path(model(), "model.safetensors").stat().st_size)
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    result = fork(limit, partial(as_main, command("grpo", **flags)), ranks=2)
    assert result.returncode == 1 and "Step 2 has no checkpoint, so its optimizer state is missing" in result.stderr
    assert load_file(Path(flags["output_dir"], "model/model.safetensors")).keys()


@pytest.mark.parametrize("name", ["README.md", "model.gguf", "notes/plan.txt"])
def test_an_export_with_a_users_file_is_not_replaced(light, name):
    flags = light("gpo", steps=1, resume=True)
    path = train("gpo", **flags) / "model" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    before = contents(flags["output_dir"])
    for change in {"steps": 2}, {"export_dtype": "float16"}:
        with pytest.raises(UserError, match=f"you have added or edited .*{name}"):
            train("gpo", **flags | change)
    assert contents(flags["output_dir"]) == before


def test_an_export_that_is_edited_during_the_run_is_kept_under_another_name(start, tmp_path):
    policy = policy_of(start)
    for _ in range(2):
        folder = exported(policy, tmp_path / "out")
    (folder / "model.gguf").write_text("mine")
    exported(policy, folder)
    assert [path.parent.name for path in tmp_path.glob("out*/README.md") if path.parent != folder] == ["out.earlier-1"]
    assert (tmp_path / "out.earlier-1/model.gguf").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "extra", "options"),
    [
        ("qwen3_5", "mtp.fc.weight", {}),
        ("llama", "v_head.weight", {"lora_rank": 2}),
        ("gpt2", "h.0.attn.bias", {}),
        ("mixtral", "model.layers.2.draft.weight", {"sharded": True}),
    ],
)
def test_an_export_has_the_tensors_that_loading_skips_and_no_stale_one(model, tmp_path, name, extra, options):
    start = Path(shutil.copytree(model(name), tmp_path / "start"))
    own = {key: x.clone() for key, x in load_file(start / "model.safetensors").items()}
    stored = {key.removeprefix("transformer."): x for key, x in own.items()}  # as GPT-2 is published
    save_file(stored | {extra: torch.arange(4.0)}, start / "model.safetensors", {"format": "pt"})
    policy = policy_of(start, **options)
    for block in policy.blocks():
        policy.loaded(block)
    tensors = load_file(exported(policy, tmp_path / "out", merge=True) / "model.safetensors")
    torch.testing.assert_close(tensors, own | {extra: torch.arange(4.0)})


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_4_bit_run_exports_the_model_that_it_evaluated(light, data, tmp_path, name):
    start = tiny.build(name, tmp_path)
    flags = light("grpo", model=start, eval_dataset=data["text"], lora_rank=2, load_in_4bit=True, resume=True)
    run = train("grpo", **flags)
    groups = read_jsonl(run / "eval_rollouts.jsonl")[-5:]
    ids = torch.tensor([groups[0]["prompt_ids"] + groups[0]["completion_ids"][0]])
    code = re.search(r"    from peft.*THIS_ADAPTER..", (run / "model/README.md").read_text(), re.S)[0]
    code = textwrap.dedent(code).replace(repr(tmp_path.name), repr(start)).replace("THIS_ADAPTER", str(run / "model"))
    exec(code, scope := {})
    as_the_card_says = loader.prepare(scope["model"], loader.Source(start))(ids).logits
    train("grpo", **flags | {"merge_lora": True})
    merged = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(merged(ids).logits, as_the_card_says, atol=1e-4, rtol=1e-4)
    again = train("grpo", **light("grpo", model=str(run / "model"), eval_dataset=data["text"], steps=0))
    assert [x["completion_ids"] for x in read_jsonl(again / "eval_rollouts.jsonl")] == [
        x["completion_ids"] for x in groups
    ]


def test_an_export_loads_whatever_else_the_starts_config_names(start, tmp_path):
    (start / "model.safetensors").rename(start / "other.safetensors")
    named = {"auto_map": {"AutoModel": "modeling_mine.Mine"}, "transformers_weights": "other.safetensors"}
    (start / "config.json").write_text(json.dumps(read(start) | named))
    (start / "modeling_mine.py").write_text("from .missing import Layer\n")
    policy = policy_of(start)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(exported(policy, tmp_path / "out"))
    torch.testing.assert_close(loaded.state_dict(), policy.model.state_dict())


def test_nothing_that_people_share_has_a_local_path(light, model, data, tmp_path):
    home = tmp_path / "secret:1" / "secret"
    start = Path(shutil.copytree(model(), home / "start"))
    notes = {"name_or_path": str(home), "special_tokens_map_file": f"{home}/special_tokens_map.json"}
    (start / "tokenizer_config.json").write_text(json.dumps(read(start, "tokenizer_config.json") | notes))
    paths = {"model": start, "reference": start, "dataset": shutil.copy(data["text"], home), "output_dir": home / "run"}
    flags = light("grpo", **{name: str(path) for name, path in paths.items()}, steps=1, resume=True, stop="//")
    train("grpo", **flags)
    run = train("grpo", **flags | {"steps": 2, "reward": function("odd")})
    assert '"//"' in (run / "model/README.md").read_text()
    view.main(view.Args(run))
    for path in (run / "view.html", *(run / "model").iterdir()):
        assert b"secret" not in path.read_bytes() and bytes(ROOT) not in path.read_bytes(), path


@pytest.mark.parametrize("options", [{}, {"load_in_4bit": True, "lora_rank": 2}], ids=str)
def test_an_adapter_needs_the_base_that_it_was_trained_on(light, model, start, options):
    adapter = train("gpo", **light("gpo", model=str(start), **{"lora_rank": 2} | options)) / "model"
    assert policy_of(adapter, **options).base_fingerprint == read(adapter, "plainrl.json")["base_fingerprint"]
    if options:
        with pytest.raises(UserError, match="Pass --load-in-4bit --lora-rank 2"):
            policy_of(adapter)
    assert read(adapter, "plainrl.json")["step"] == 2
    shutil.copy(Path(model("llama", 1), "model.safetensors"), start)
    with pytest.raises(UserError, match="was trained on other weights than .*start has now"):
        policy_of(adapter, **options)
    shutil.rmtree(start)
    with pytest.raises(UserError, match="the base model .*start, which adapter_config.json of .* names: it is missing"):
        policy_of(adapter)
