"""Random models of real shapes, against the card's measured limits and against TRL. A rehearsal counts instead.

ms_at_N_rows       a token in the script's whole token loop, with graph captures: 256 after prompts of 512, groups of 8
startup_seconds    the first rollout, of 8 rows: compiling and checking the kernels, and capturing a graph
floor_at_N_rows    the time to read the weights and the KV cache once, at the bandwidth of a 1 GiB copy
seconds, peak_gib  the second of two GRPO steps: 16 prompts of 100 words, 8 completions of 256 tokens each, no KL
training_share     the linear layers' FLOPs in that update, over its time and the rate of a large matmul
A skewed step ends its completions at log-normal lengths, with a median of 64 tokens.
TRL makes the same steps, if it is installed, with micro-batches of 16. benchmark.speed tunes that. Both have float32
weights, compute in bfloat16, and leave out cuDNN's attention. TRL samples with transformers' `generate`, and not vLLM.
"""

import random
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import SkipTest
from unittest.mock import patch

import torch

import grpo
from benchmark.gpu import rehearsal
from benchmark.gpu.scripts import no_fallback
from benchmark.gpu.stage import EXPECT_TRITON, REHEARSAL, Check, best_precision
from benchmark.gpu.watch import Operations
from benchmark.lab import measure, random_model
from benchmark.lab.runs import train
from benchmark.lib import command, workloads
from benchmark.lib.files import Row, read_jsonl, write_jsonl
from common import ranks
from common.chat.tokenizer import Tokenizer
from common.episodes import Episode, Prompt
from common.errors import require
from common.fast import graphs
from common.fast.engine import Engine
from common.fast.path import FastPath
from common.policy import Policy, Settings
from common.run.memory import GIB, device_bytes

STEP_GIB = {"qwen2.5-0.5b": 12, "qwen3-1.7b": 38}  # the least card for a step, by the count of `fit_to_memory`
SHAPES = tuple(STEP_GIB)
TIMED = not REHEARSAL
GROUP = 8
ROWS = (8, 64, 256)
# Decoding alone: tokens in a prompt, and tokens decoded.
PROMPT_TOKENS, DECODED = (512, 256) if TIMED else (8, 1)
# A whole step: prompts, words in each, and new tokens.
PROMPTS, WORDS, NEW_TOKENS = (16, 100, 256) if TIMED else (1, 130, 3)  # a shorter row would skip FlexAttention
TRL_MICRO_BATCH = 16 if TIMED else 8


def _texts() -> list[str]:
    rng = random.Random(0)
    words = ["the", "sum", "of", "and", "is", "how", "many", "each", "has", "more"]
    return [" ".join(rng.choices(words, k=WORDS)) for _ in range(2 * PROMPTS)]


@cache
def _model(shape: str, scratch: Path) -> str:
    """Built once for all checks of the stage."""
    with ranks.device():
        return random_model.build(shape, _texts(), scratch / shape, torch.bfloat16, narrow=REHEARSAL)


def _seconds(work: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@cache
def _bandwidth() -> float:
    """Bytes read and written a second, in the best of ten copies of 1 GiB."""
    source, target = torch.zeros(2, 2**28, device=ranks.device())
    return 2 * source.nbytes / min(_seconds(lambda: target.copy_(source)) for _ in range(10))


def matmul_limit() -> float:
    """FLOP/s in the best of ten large matmuls, in the compute type."""
    a, b = torch.randn(2, 8192, 8192, device=ranks.device(), dtype=ranks.compute_dtype("auto"))
    return 2 * 8192**3 / min(_seconds(lambda: a @ b) for _ in range(10))


def _least_bytes(policy: Policy, rows: int) -> float:
    """What a decode step must read: the weights, each prompt's cache once, and each row's own."""
    config = policy.source.config
    cached_tokens = rows / GROUP * PROMPT_TOKENS + rows * DECODED / 2
    keys_and_values = 2 * cached_tokens * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return policy.dtype.itemsize * (sum(weight.numel() for weight in policy.parameters()) + keys_and_values)


def _sample(policy: Policy, rows: int, new_tokens: int) -> None:
    prompts = [Prompt(random.Random(p).choices(range(1, 256), k=PROMPT_TOKENS)) for p in range(0, rows, GROUP)]
    episodes = [Episode(prompts[row // GROUP], (row,)) for row in range(rows)]
    grpo.sample(policy, episodes, grpo.Args(max_new_tokens=new_tokens))


def _counts(work: Callable[[], Any]) -> tuple[int, int, list[rehearsal.Graph]]:
    """Launches outside any graph, host reads, and the graphs that were replayed."""
    reads = rehearsal.DEVICES.host_reads
    spy = patch.object(rehearsal.Graph, "replay", autospec=True, side_effect=rehearsal.Graph.replay)
    with spy as replay, Operations() as operations:
        work()
    return operations.launches, rehearsal.DEVICES.host_reads - reads, [call.args[0] for call in replay.call_args_list]


def _count_decoding(policy: Policy, figures: dict[str, Any]) -> None:
    """With one row, for the interpreter's sake. The counts are the same for any number."""
    with patch.object(graphs, "LEAST_ROWS", 1), policy.sampler.current_weights():
        _sample(policy, 1, 2)  # captures
        prefill, whole = (_counts(partial(_sample, policy, 1, tokens)) for tokens in (1, 2))
        with Operations() as inside:
            for function, inputs, options, _ in (operation for graph in whole[2] for operation in graph.operations):
                function(*inputs, **options)
    figures |= {"replays_a_token": len(whole[2]), "launches_in_graph": inside.launches, "layers": len(policy.layers)}
    figures |= {"launches_outside": whole[0] - prefill[0], "host_reads_a_token": whole[1] - prefill[1]}


def _rollout(policy: Policy, rows: int, new_tokens: int) -> None:
    with policy.sampler.current_weights():
        _sample(policy, rows, new_tokens)


def _time_decoding(policy: Policy, figures: dict[str, Any]) -> None:
    """Each timing is a rollout of its own, so it captures its graphs as a step's rollout does."""
    start = time.perf_counter()
    for rows in ROWS:
        _rollout(policy, rows, 3)  # compiles and checks the kernels
        figures.setdefault("startup_seconds", time.perf_counter() - start)
        prefill, whole = (_seconds(partial(_rollout, policy, rows, tokens)) for tokens in (1, 1 + DECODED))
        figures[f"ms_at_{rows}_rows"] = 1000 * (whole - prefill) / DECODED
        figures[f"floor_at_{rows}_rows"] = 1000 * _least_bytes(policy, rows) / _bandwidth()


def decoding(shape: str, folder: Path, figures: dict[str, Any], lora_rank: int = 0) -> None:
    """The script's whole token loop. A loop of one token is only the prefill, so that is taken off."""
    if not EXPECT_TRITON or (lora_rank and not find_spec("peft")):
        raise SkipTest("needs Triton, and for LoRA the peft extra")
    tokenizer = Tokenizer(_model(shape, folder.parent))
    tokenizer.stop_ids = []  # every row runs to the end
    settings = Settings(
        fast_path=FastPath(), longest=PROMPT_TOKENS + DECODED + 1, precision=best_precision(), lora_rank=lora_rank
    )
    policy = Policy(tokenizer, settings).to(ranks.device())
    engine = policy.sampler
    require(isinstance(engine, Engine), "the model fell back to the padded path")
    assert isinstance(engine, Engine)
    (_time_decoding if TIMED else _count_decoding)(policy, figures)
    require(engine.graphs.passing and engine.graphs.checked, "sampling fell back from its CUDA graph")


def _step_flags(shape: str, folder: Path) -> Row:
    """Two steps, of which the second is measured: the first compiles, and has no optimizer state."""
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in _texts()]
    flags = {"model": _model(shape, folder.parent), "dataset": write_jsonl(folder / "prompts.jsonl", rows)}
    sizes = {"steps": 2, "prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": NEW_TOKENS}
    return flags | sizes | {"kl_coef": 0.0, "learning_rate": 1e-6, "reward": f"{workloads.__file__}:varied"}


def _step_figures(row: Row) -> Row:
    figures = {"completion_tokens": row["completion_tokens"]}
    if TIMED:
        figures |= {"seconds": row["time/step"], "sampling_seconds": row["time/sample"]}
        figures["peak_gib"] = row["memory/peak_gib"]
    return figures


def _skip_if_too_large(shape: str) -> None:
    if TIMED and device_bytes() < STEP_GIB[shape] * GIB:
        raise SkipTest(f"training all of {shape} needs a card of {STEP_GIB[shape]} GiB")


def step(shape: str, folder: Path, figures: dict[str, Any], compiled: bool = False, skewed: bool = False) -> None:
    _skip_if_too_large(shape)
    lengths = workloads.skewed_lengths(PROMPTS * GROUP, NEW_TOKENS)

    def stops(_: Tokenizer, episode: Episode) -> bool:
        prompt, completion = episode.seed[-2:]
        return episode.length >= lengths[prompt * GROUP + completion]

    flops: list[int] = []  # of each step's linear layers, forward and backward
    micro_batches = Policy.micro_batches

    def counted(policy: Policy, *inputs: Any) -> Any:
        batches = micro_batches(policy, *inputs)
        body = sum(weight.numel() for weight in policy.layers.parameters())
        head = policy.model.get_output_embeddings().weight.numel()
        flops.append(sum(6 * (b.inputs["input_ids"].numel() * body + len(b.targets) * head) for b in batches))
        return batches

    flags = _step_flags(shape, folder) | {"compile": compiled}
    # Writing the checkpoint and the export would take longer than the steps.
    with (
        patch("common.run.checkpoints.save"),
        patch("common.run.saving.export"),
        patch.object(Policy, "micro_batches", counted),
        patch.object(Tokenizer, "stops", stops) if skewed else nullcontext(),
        no_fallback(flags),
    ):
        last = read_jsonl(train("grpo", **flags, output_dir=str(folder / "run")) / "metrics.jsonl")[-1]
    require(last["grad_norm"], "the step trained on nothing")
    figures |= _step_figures(last)
    if not TIMED:
        figures["training_flops"] = flops[-1]
    else:
        limit = matmul_limit()
        figures |= {"matmul_tflops": limit / 1e12, "training_share": flops[-1] / last["time/update"] / limit}


def trl_step(shape: str, folder: Path, figures: dict[str, Any], skewed: bool = False) -> None:
    if not find_spec("trl"):
        raise SkipTest("TRL is not installed")
    if TIMED and (device_bytes() < 2 * STEP_GIB[shape] * GIB or best_precision() != "bfloat16"):
        raise SkipTest(f"TRL's step is set up for bfloat16 and a card of {2 * STEP_GIB[shape]} GiB")
    words = command.flags(script="grpo", micro_batch=TRL_MICRO_BATCH, skewed=skewed, **_step_flags(shape, folder))
    figures |= _step_figures(measure.train(["-m", "benchmark.trl_peer", *words])["rows"][-1])


def checks(shape: str) -> dict[str, Check]:
    measures: dict[str, Any] = {"decoding": decoding, "a step": step, "TRL's step": trl_step}
    measures |= {"a skewed step": partial(step, skewed=True), "TRL's skewed step": partial(trl_step, skewed=True)}
    return {f"{name}, {shape}": partial(each, shape) for name, each in measures.items()}


CHECKS = checks(SHAPES[0])
