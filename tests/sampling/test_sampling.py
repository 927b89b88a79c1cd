"""What is sampled, where it stops, and which ids are trained on."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import function

from benchmark.lab import naive
from benchmark.lab.runs import metrics, rollouts, train
from benchmark.lib import tiny
from common.sampling.draws import draw

PROBS = torch.tensor([0.05, 0.4, 0.0, 0.1, 0.25, 0.0, 0.2])


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (0, 1.0, [0, 1, 3, 4, 6]),
        (2, 1.0, [1, 4]),
        (99, 1.0, [0, 1, 3, 4, 6]),
        (0, 0.7, [1, 4, 6]),
        (3, 0.7, [1, 4]),
        (0, 1e-9, [1]),
    ],
)
def test_draws_follow_the_filtered_distribution(top_k, top_p, kept):
    grid = (torch.arange(300, dtype=torch.float64) + 0.5) / 300
    edges = torch.tensor([0.0, 1 - 2**-53], dtype=torch.float64)
    uniforms = torch.cat([torch.cartesian_prod(grid, grid), torch.cartesian_prod(edges, edges)])
    tokens = draw(PROBS.log().expand(len(uniforms), -1), uniforms, top_k, top_p)
    assert tokens.unique().tolist() == kept
    torch.testing.assert_close(
        tokens.bincount()[kept] / len(tokens), PROBS[kept] / PROBS[kept].sum(), atol=0.005, rtol=0
    )


def test_the_checkpoints_own_sampling_settings_are_ignored(small, model, tmp_path):
    folder = Path(shutil.copytree(model(), tmp_path / "model"))
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "repetition_penalty": 9.0}))
    options = {"steps": 1, "prompts_per_step": 1, "group_size": 4000, "max_new_tokens": 1, "sample_rows": 4000}
    run = train("grpo", **small("grpo", model=str(folder), **options))
    (group,) = rollouts(run)
    expected = (naive.load(folder)(torch.tensor([group["prompt_ids"]])).logits[0, -1] / 0.8).softmax(0)
    counts = torch.tensor(group["completion_ids"])[:, 0].bincount(minlength=len(expected))
    assert ((counts - 4000 * expected).abs() <= 4.5 * (4000 * expected).sqrt() + 2).all()


def test_every_stop_token_ends_a_completion_and_sampled_ids_are_kept(light):
    run = train("grpo", **light("grpo", steps=1, group_size=300, temperature=5.0, max_new_tokens=30))
    ends, split_pairs, lengths = Counter(), 0, 0
    for group in rollouts(run):
        for ids, finished in zip(group["completion_ids"], group["finished"], strict=True):
            assert not set(ids[:-1]) & set(tiny.STOPS)
            assert finished == (ids[-1] in tiny.STOPS) and (finished or len(ids) == 30)
            ends[ids[-1]] += finished
            split_pairs += (tiny.VOCABULARY["a"], tiny.VOCABULARY["b"]) in zip(ids, ids[1:], strict=False)
            lengths += len(ids)
    assert set(+ends) == set(tiny.STOPS)
    assert split_pairs > 0  # `ab` is a token too
    assert metrics(run)[0]["completion_tokens"] == lengths


def test_stop_strings_span_tokens_and_cut_the_text(light):
    run = train(
        "grpo", **light("grpo", steps=1, group_size=300, temperature=5.0, max_new_tokens=30, stop=["a", "12", "3 "])
    )
    pairs = [pair for group in rollouts(run) for pair in zip(group["completions"], group["finished"], strict=True)]
    for stop in ("a", "12", "3 "):
        stopped = [(text, finished) for text, finished in pairs if stop in text]
        assert stopped
        assert all(finished and text.index(stop) == len(text) - len(stop) for text, finished in stopped)


def test_turns_join_as_the_template_would_and_the_limit_holds(light):
    run = train("grpo", **light("grpo", turns=True, steps=1, group_size=20))
    tokenizer, turns = tiny.make_tokenizer(), Counter()
    for group in rollouts(run):
        for talk, ids, mask in zip(
            group["completions"], group["completion_ids"], group["completion_masks"], strict=True
        ):
            turns[len(talk)] += 1
            given = tokenizer.decode([token for token, own in zip(ids, mask, strict=True) if not own])
            assert given == "".join(f"\nuser:{message['content']}<end>\nassistant:" for message in talk[1::2])
    assert set(turns) == {1, 3, 5}


def test_an_episode_ends_when_the_context_is_full(light):
    flags = light("grpo", "gpt2", turns=True, steps=1, group_size=40, max_turns=50, reward=function("varied"))
    lengths = [len(g["prompt_ids"]) + len(ids) for g in rollouts(train("grpo", **flags)) for ids in g["completion_ids"]]
    assert 100 < max(lengths) <= 128
