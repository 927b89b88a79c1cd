"""The CPU's linear layers against the stock ones."""

import pytest
import torch

from common.fast import patches
from common.fast.cpu import linear, native


@pytest.mark.parametrize("instructions", ["AVX2", "AVX512"])  # each has its own way to multiply
def test_rerouted_layers_equal_the_stock_ones(monkeypatch, instructions):
    monkeypatch.setattr(native, "INSTRUCTIONS", instructions)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(12, 20), linear.Conv1D(7, 20), torch.nn.Linear(7, 3, bias=False))
    x = torch.randn(2, 5, 12, requires_grad=True)

    def results():
        output = model(x)
        return output, *torch.autograd.grad(output.square().sum(), [x, *model.parameters()])

    expected = results()
    patches.reroute(model)
    torch.testing.assert_close(results(), expected)
    with torch.no_grad(), linear.packed_weights(model):
        torch.testing.assert_close(model(x), expected[0])
