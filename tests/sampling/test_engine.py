"""The paged sampler: batching and memory never change a sample, and what it computes and holds."""

import pytest
import torch
from support import function, load_policy

import grpo
from benchmark.lab.runs import rollouts, train
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Prompt
from common.errors import UserError
from common.fast.engine import Engine
from common.fast.scheduler import Scheduler
from common.sampling import draws

LONG = {"steps": 1, "group_size": 4, "max_new_tokens": 60, "temperature": 3.0, "kl_coef": 0.0}


@pytest.mark.parametrize(("turns", "pages"), [(False, 10), (True, 20)])
def test_refills_and_preemptions_leave_the_samples_of_the_models_own_cache(light, monkeypatch, turns, pages):
    def samples(**options):
        return rollouts(train("grpo", **light("grpo", turns=turns, reward=function("constant"), **LONG, **options)))

    monkeypatch.setattr(Tokenizer, "stops", lambda _, episode: episode.ids[-1] in (1, 2))  # replies of several pages
    expected = samples(fast_path=False)
    assert samples() == samples(sample_rows=3, micro_batch_tokens=7) == expected

    preempted, make_room = [], Scheduler._make_room

    def noting(scheduler, row):
        before = len(scheduler.waiting)
        make_room(scheduler, row)
        preempted.append(len(scheduler.waiting) - before)

    monkeypatch.setattr(Scheduler, "_make_room", noting)
    monkeypatch.setattr(Engine, "_capacity", lambda *_: pages)
    assert samples() == expected and sum(preempted) > 0


def test_an_episode_of_many_turns_computes_each_token_once(light, monkeypatch):
    computed, sample = [], grpo.sample

    def counting(policy, *rest):
        embedding = policy.sampler.model.get_input_embeddings()
        with embedding.register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel())):
            sample(policy, *rest)

    monkeypatch.setattr(grpo, "sample", counting)
    groups = rollouts(train("grpo", **light("grpo", turns=True, max_turns=6, **LONG)))
    assert max(len(talk) for group in groups for talk in group["completions"]) > 6
    assert 0 < sum(computed) <= sum(len(g["prompt_ids"]) + sum(map(len, g["completion_ids"])) for g in groups)


@pytest.fixture
def policy(model):
    return load_policy(model(), longest=20_000, precision="bfloat16", many_turns=True)


def episodes(count=4):
    return [Episode(Prompt([9, 10, 11]), (i,)) for i in range(count)]


def test_the_cache_follows_the_replies_in_the_compute_type_and_ends_with_the_rollout(policy):
    sizes = []
    for limit in (256, 16_384):
        with policy.sampler.current_weights():
            grpo.sample(policy, episodes(), grpo.Args(max_new_tokens=limit, temperature=5.0))
            stored = [x for pair in policy.sampler._kept[0].cache.layers.values() for x in pair]
        assert {x.dtype for x in stored} == {torch.bfloat16} and policy.sampler._kept is None
        sizes.append(sum(x.nbytes for x in stored))
    assert sizes[0] == sizes[1]


def test_an_episode_whose_past_a_fork_rewrote_is_computed_anew(policy):
    edited, args = episodes(1), grpo.Args(max_new_tokens=3)
    with policy.sampler.current_weights():
        grpo.sample(policy, edited, args)
        edited[0].ids[0] += 1
        fresh = [Episode(edited[0].prompt, edited[0].seed, ids=list(edited[0].ids))]
        logits = [next(policy.sampler.decode(which, 1, 1))[1] for which in (edited, fresh)]
    assert torch.equal(*logits)


def test_a_token_loop_that_appends_nothing_is_an_error(policy):
    with policy.sampler.current_weights(), pytest.raises(UserError, match="gave an episode no token"):
        list(policy.sampler.decode(episodes(), 5, 2))


@pytest.mark.parametrize("spread", [0.1, 2.0, 8.0])
def test_a_nucleus_is_the_sorted_one_and_a_narrow_one_needs_no_sort(monkeypatch, spread):
    torch.manual_seed(0)
    probs = (spread * torch.randn(6, 9000)).double().softmax(1)
    best = probs.sort(descending=True).values
    expected = best.gather(1, (best.cumsum(1) < 0.9).sum(1, keepdim=True))
    if spread > 1:
        monkeypatch.setattr(torch.Tensor, "sort", lambda *_, **__: pytest.fail("the vocabulary was sorted"))
    assert torch.equal(draws.nucleus_edge(probs, 0.9), expected)
