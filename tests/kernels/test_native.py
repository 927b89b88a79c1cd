"""The C kernels against float64 and against the torch code that GPUs run."""

import shutil
from functools import cache

import pytest
import torch
import transformers
from support import FAST

from benchmark.lab.runs import metrics, rollouts, train
from benchmark.lib import tiny_configs
from common.episodes import Episode, Prompt
from common.fast import paged, patches
from common.fast.cpu import linear, native, panels
from common.fast.engine import new_rows
from common.fast.runner import Runner

pytestmark = pytest.mark.skipif(not (linear.ENABLED and shutil.which("gcc")), reason="needs x86 and gcc")


@pytest.fixture
def compiler(monkeypatch):
    """Has the kernels built anew, by another command."""

    def use(command):
        monkeypatch.setattr(native, "COMPILER", command)
        monkeypatch.setattr(native, "library", cache(native.library.__wrapped__))

    return use


@pytest.fixture(params=[1, 2, 3, 4])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def layouts(matrix):
    """The same values by rows, by columns, and with gaps."""
    return matrix, matrix.T.contiguous().T, matrix.repeat_interleave(2, dim=1)[:, ::2]


def assert_product(result, x, weight, bias):
    torch.testing.assert_close(result.double(), x.double() @ weight.double().T + bias, atol=5e-4, rtol=0)


@pytest.mark.parametrize(("lanes", "flag"), [(8, "-U__AVX512F__"), (16, "-D__AVX512F__")])
@pytest.mark.slow
def test_products_at_every_edge_of_a_tile_and_a_block(compiler, lanes, flag):
    compiler([*native.COMPILER, flag])
    torch.manual_seed(0)
    for inputs, outputs in [(1, 1), (5, 15), (64, 16), (33, 17), (7, 32), (288, 40), (579, 97)]:
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        for strided in layouts(weight):
            layer = panels.Panels(native.library(), strided, bias)
            assert layer.panels.shape[2] == 2 * lanes
            for rows in [*range(1, 14), 324, 325]:
                for x in layouts(torch.randn(rows, inputs)):
                    assert_product(layer(x), x, weight, bias)
                    assert_product(panels.product(native.library(), x, strided, bias), x, weight, bias)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 3), (5, 70), (400, 33), (1000, 20), (1400, 50)])
def test_a_row_of_a_product_depends_on_neither_threads_nor_other_rows(threads, rows, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 300), torch.randn(outputs, 300)
    result = panels.product(native.library(), x, weight, None)
    assert_product(result, x, weight, 0)
    torch.set_num_threads(1)
    assert torch.equal(result[-1:], panels.product(native.library(), x[-1:], weight, None))


def test_packed_weights_take_only_what_they_can_read_and_are_never_stale():
    model, x = torch.nn.Linear(4, 3), torch.ones(2, 1, 4)
    patches.reroute(model)
    for value in (1.0, 2.0):
        model.weight.data.fill_(value)
        with torch.no_grad(), linear.packed_weights(model):
            assert model.packed.takes(x)
            assert not any(map(model.packed.takes, [x.double(), x[..., :3], torch.ones(panels.MAX_ROWS + 1, 4)]))
            torch.testing.assert_close(model(x), (4 * value + model.bias).expand(2, 1, 3))
    assert model.packed is None


@pytest.mark.parametrize("head_size", [8, 24, 64, 256, 12, 264])
def test_decoding_equals_the_models_own_pass_as_rows_finish(monkeypatch, head_size):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny_configs.ATTENTION, head_dim=head_size)).eval()
    sequences = [[5, 6, 7], [8] * 19, [5, 6, 7], [9]]
    tokens = torch.randint(2, 20, (4, 12))
    with torch.no_grad():
        own = [
            model(torch.tensor([[*start, *rest]])).logits[0, -12:]
            for start, rest in zip(sequences, tokens, strict=True)
        ]
        patches.install(model)
        if head_size not in (12, 264):  # those two are left to torch
            monkeypatch.setattr(paged, "reference", lambda *_: pytest.fail("the kernel did not run"))
        runner, rows = Runner(model, budget=64), new_rows([Episode(Prompt(ids)) for ids in sequences])
        runner.scheduler.submit(rows, len(rows))
        live, _ = runner.step(12)
        for step in range(12):
            for row in live:
                row.tokens.append(int(tokens[rows.index(row), step]))
            runner.scheduler.finish([row for row in live if (rows.index(row), step) in ((0, 3), (1, 9))])
            live, logits = runner.step(12)
            torch.testing.assert_close(logits, torch.stack(own)[[*map(rows.index, live)], step], atol=1e-4, rtol=0)


def test_a_failed_build_is_reported_in_the_compilers_words(compiler, capsys):
    compiler([*native.COMPILER, "-fno-such-option"])
    assert native.library() is None
    printed = capsys.readouterr().out
    assert "error" in printed and "-fno-such-option" in printed and "-march" not in printed


@pytest.mark.parametrize("name", FAST)
@pytest.mark.slow
def test_without_a_compiler_a_run_says_so_once_and_does_the_same(light, compiler, capsys, name):
    built = train("grpo", **light("grpo", name, steps=1))
    assert "gcc" not in capsys.readouterr().out
    compiler(["false" if name == "llama" else "no-such-compiler"])
    plain = train("grpo", **light("grpo", name, steps=1))
    printed = capsys.readouterr().out
    assert printed.count("gcc could not build") == 1 and "takes the fast path" in printed
    assert [group["completions"] for group in rollouts(plain, 1)] == [
        group["completions"] for group in rollouts(built, 1)
    ]
    assert metrics(plain)[0]["sampler_gap"] < 1e-4
    assert metrics(plain)[0]["grad_norm"] == pytest.approx(metrics(built)[0]["grad_norm"], rel=1e-3)
