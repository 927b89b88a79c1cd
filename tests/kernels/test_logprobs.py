"""The tiled log-probabilities against float64, with the torch functions and with the Triton kernels."""

import sys

import pytest
import torch
from support import execute
from torch.utils._python_dispatch import TorchDispatchMode

from common.kernels import logprobs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # without a GPU, Triton's interpreter runs the kernels


@pytest.fixture(params=["torch", "triton"])
def functions(request):
    module = (
        logprobs
        if request.param == "torch"
        else pytest.importorskip("triton") and pytest.importorskip("common.kernels.triton_logprobs")
    )
    return module.tile_stats, module.tile_gradient


@pytest.mark.parametrize(
    ("vocabulary", "offset", "options"),
    [
        (257, 0, {}),
        (50_257, 0, {"temperature": 0.6}),
        (5_000, 0, {"temperature": 0.7, "scale": 0.5, "cap": 3.0}),
        (5_000, -2_000, {}),
    ],
)
def test_values_and_gradients(functions, monkeypatch, vocabulary, offset, options):
    monkeypatch.setitem(logprobs.TILE_SIZE, DEVICE, 5 * 4096)
    torch.manual_seed(0)
    # Multiples of 1/16, so that the logits are exact in float32 even when they are very negative.
    hidden, weight, bias = (
        (torch.randn(shape) * 16).round().to(DEVICE) / 16 for shape in ((5, 8), (vocabulary, 8), vocabulary)
    )
    bias += offset
    targets = torch.tensor([0, vocabulary - 1, 256, 4096 % vocabulary, 4095 % vocabulary], device=DEVICE)
    upstream = torch.randn(2, 5, device=DEVICE)

    exact = [x.double().requires_grad_() for x in (hidden, weight, bias)]
    logits = (exact[0] @ exact[1].T + exact[2]) * options.get("scale", 1)
    logits = options["cap"] * (logits / options["cap"]).tanh() if "cap" in options else logits
    distribution = torch.distributions.Categorical(logits=logits / options.get("temperature", 1))
    expected = torch.stack([distribution.log_prob(targets), distribution.entropy()])
    (expected * upstream).sum().backward()

    inputs = [x.requires_grad_() for x in (hidden, weight, bias)]
    actual = torch.stack(logprobs.from_hidden(*inputs, targets, functions=functions, **options))
    (actual * upstream).sum().backward()
    ours, theirs = [actual, *(x.grad for x in inputs)], [expected, *(x.grad for x in exact)]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=3e-5, check_dtype=False)


def test_kernel_offsets_are_64_bit():
    pytest.importorskip("triton")
    from common.kernels import triton_logprobs as kernels

    # The last row starts past 2^31, though its stride fits in 32 bits. Untouched pages cost no memory.
    wide = torch.empty(2**31 + 1024, dtype=torch.float16, device=DEVICE).as_strided((3, 100), (2**30 + 8, 1))
    small = torch.randn(3, 100, device=DEVICE).half()
    targets, terms = torch.tensor([1, 50, 99], device=DEVICE), torch.rand(3, 5, device=DEVICE) + 2
    wide.copy_(small)
    torch.testing.assert_close(
        kernels.tile_stats(wide, targets, 1.0, None), logprobs.tile_stats(small, targets, 1.0, None)
    )
    expected = logprobs.tile_gradient(small, targets, terms, 1.0, None)
    torch.testing.assert_close(kernels.tile_gradient(wide, targets, terms, 1.0, None), expected)


COMPILE = """
import itertools, triton
from triton.backends.compiler import GPUTarget
from common.kernels import triton_logprobs as kernels
for kernel, arch, dtype, capped in itertools.product(
    (kernels.stats_kernel, kernels.gradient_kernel), (80, 90), ("*fp32", "*bf16"), (False, True)
):
    types = [dtype, "i32", "i32", "*i64", "*fp32", "fp32", "fp32", "constexpr", "constexpr"]
    constants = {"CAPPED": capped, "BLOCK": kernels.BLOCK}
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types)), constants)
    built = triton.compile(source, target=GPUTarget("cuda", arch, 32))
    print(len(built.asm["cubin"]) > 0 and f"sm_{arch}" in built.asm["ptx"])
"""


@pytest.mark.slow
def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    pytest.importorskip("triton")
    result = execute([sys.executable, "-c", COMPILE], {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)})
    assert result.stdout.split() == ["True"] * 16, result.stderr[-3000:]


def test_cuda_gets_the_kernels():
    pytest.importorskip("triton")
    assert [logprobs.tile_functions(device)[0].__module__ for device in ("cuda", "cpu")] == [
        "common.kernels.triton_logprobs",
        "common.kernels.logprobs",
    ]


def test_no_tensor_holds_all_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight = torch.randn(1024, 8, requires_grad=True), torch.randn(30_000, 8, requires_grad=True)
    with Watch():
        sum(logprobs.from_hidden(hidden, weight, None, torch.arange(1024))).sum().backward()
    assert 0 < max(sizes) <= 1024 * 30_000 / 10
