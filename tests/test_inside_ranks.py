"""What only the ranks themselves can see. This file is also the program that they run."""

import sys

import torch
from support import execute, torchrun
from torch import nn

import grpo
from common import ranks
from common.chat.tokenizer import Tokenizer
from common.models.loader import Source
from common.policy import Policy, Settings
from common.run.metrics import Meter


def ddp_holds_one_copy_of_the_gradients(folder):
    policy, args = Policy(Tokenizer(Source(folder)), Settings(longest=20)), grpo.Args()
    model, optimizer = grpo.wrap(policy, [], args), torch.optim.SGD(policy.parameters())
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    for step in (1, 2):
        with model.no_sync():
            model(*policy.micro_batches([]))[0].sum().backward()
        assert len({weight.grad.untyped_storage().data_ptr() for weight in policy.parameters()}) == 1  # the bucket
        model(*policy.micro_batches([]))[0].sum().backward()
        grpo.optimizer_step(policy, optimizer, args, Meter(), step)


def replicated_shards_wait_as_long_as_the_world():
    groups = ranks.mesh(shard_size=1).get_all_groups()
    assert [group.size() for group in groups] == [2, 1]
    assert {group._get_backend(torch.device("cpu")).options._timeout for group in groups} == {ranks.TIMEOUT}


def test_on_two_ranks(model):
    result = execute([*torchrun(2), __file__, model()])
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    ranks.start()
    ddp_holds_one_copy_of_the_gradients(sys.argv[1])
    replicated_shards_wait_as_long_as_the_world()
    torch.distributed.destroy_process_group()
