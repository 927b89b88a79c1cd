"""The table of families in docs/models.md is true."""

import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from processes import on_ranks
from support import ROOT, assert_naive_gradient

from benchmark.lab import naive
from benchmark.lab.runs import metrics, train, weights
from common.errors import UserError

MODELS = {
    **{"Llama": "llama", "Qwen2.5": "qwen2", "Qwen3": "qwen3", "Qwen3-MoE": "qwen3_moe", "Qwen3-VL": "qwen3_vl"},
    **{"Qwen3.5": "qwen3_5", "Gemma 3": "gemma3", "Gemma 4": "gemma4", "gpt-oss": "gpt_oss", "OLMo": "olmo3"},
    **{"Mistral": "window", "Mistral 3": "mistral3", "Phi": "phi3", "SmolLM3": "smollm3", "LFM2": "lfm2"},
    **{"Llama 4": "llama4", "Mamba": "mamba", "Falcon-H1": "falcon_h1", "Nemotron-H": "nemotron_h", "T5": "t5"},
}
PAGE = (ROOT / "docs/models.md").read_text()
ROWS = [[cell.strip() for cell in line.split("|")[1:6]] for line in re.findall(r"(?m)^\|.*", PAGE)[2:]]
TABLE = {MODELS[family]: cells for family, *cells in ROWS}
SHORT = {"prompts_per_step": 2, "max_new_tokens": 6}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sharded(small):
    """Each family's run on two ranks, and what they printed."""
    flags = {name: small("grpo", name, parallel="fsdp", **SHORT) for name in TABLE}
    return flags, on_ranks(2, *(partial(train, "grpo", **values) for values in flags.values()))


def test_every_family_is_listed():
    assert set(TABLE) == set(MODELS.values())


@pytest.mark.parametrize("name", TABLE)
def test_all_weights_train_on_the_listed_path_and_are_exported_whole(sharded, name):
    flags, (path, works, *_) = sharded[0][name], TABLE[name]
    assert works == "yes" and f"{flags['model']} takes the {path} path" in sharded[1]
    assert "without a cache" not in sharded[1] and "holds all its logits" not in sharded[1]
    assert_naive_gradient("grpo", flags)
    first, second = metrics(flags["output_dir"])
    assert max(first["sampler_gap"], second["sampler_gap"]) < 1e-4 and abs(first["kl"]) < 1e-6

    source, export = Path(flags["model"]), Path(flags["output_dir"], "model")
    trained = {key.removeprefix("model."): x for key, x in weights(flags["output_dir"], 2).items()}
    expected = dict(naive.load(source).named_parameters()) | trained
    torch.testing.assert_close(dict(naive.load(export).named_parameters()), expected, rtol=0, atol=0)
    assert {file.name for file in source.iterdir()} <= {file.name for file in export.iterdir()}


# These are dense decoders with the linear layers of Llama, which is all that an adapter sees of them.
LIKE_LLAMA = {"qwen2", "qwen3", "olmo3", "window", "smollm3"}


@pytest.mark.parametrize("name", [name for name in TABLE if name not in LIKE_LLAMA])
def test_the_default_adapter_trains_and_spares_experts_and_routers(small, name):
    flags = small("grpo", name, lora_rank=2, **SHORT)
    adapted = weights(train("grpo", **flags), 2)
    assert TABLE[name][2] == "yes" and not re.search(r"\.(experts|router|gate|visual|vision\w+)\.", " ".join(adapted))
    assert_naive_gradient("grpo", flags)


@pytest.mark.parametrize("name", [name for name, cells in TABLE.items() if cells[3]])
def test_images(small, data, capsys, name):
    flags = small("grpo", name, dataset=data["pictures"], micro_batch_tokens=200)
    if TABLE[name][3] == "with torchvision" and not find_spec("torchvision"):
        with pytest.raises(UserError, match="needs the `torchvision` extra"):
            train("grpo", **flags)
        return
    assert metrics(train("grpo", **flags))[0]["sampler_gap"] < 1e-4
    assert "takes the padded path" in capsys.readouterr().out
    assert_naive_gradient("grpo", flags)
