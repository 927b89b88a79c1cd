"""The CPU's linear layers against the stock ones."""

import pytest
import torch

from common.fast.cpu import linear, native
from common.models import patches

on_x86 = pytest.mark.skipif(not linear.ENABLED, reason="needs oneDNN on x86")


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


@on_x86
def test_frozen_weights_are_halved_only_where_no_value_changes():
    exact, finer = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    exact.weight.data = exact.weight.data.bfloat16().float()
    model, x = torch.nn.Sequential(exact, finer).requires_grad_(False), torch.randn(3, 8)
    patches.reroute(model)
    before = model(x)
    patches.halve_weights(model)
    assert [weight.nbytes for weight in model.parameters() if weight.ndim == 2] == [128, 256]
    assert exact.weight.dtype == torch.float32
    assert torch.equal(model(x), before)
