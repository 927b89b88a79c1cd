"""Admit a model to the fast path, if packed rows and the paged cache give the logits of its own forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from common.episodes import Episode
from common.fast import patches
from common.fast.attention import PackedLayout
from common.fast.engine import new_rows
from common.fast.packing import pack
from common.fast.runner import Runner
from common.models.batches import image_inputs, logits_and_hidden
from common.sampling.probe import NEW_TOKENS, Probe, same_logits

TRIAL_WINDOW = 3
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size", "sliding_window_size", "index_topk")


def try_to_admit(probe: Probe, longest: int) -> str | None:
    """Replace the model's attention. If it cannot take the fast path, leave it as it is, and return the reason."""
    model, config = probe.model, probe.source.text_config
    kinds = set(getattr(config, "layer_types", None) or ())
    windows = {name: getattr(config, name, None) for name in WINDOW_SETTINGS}
    windows = {name: size for name, size in windows.items() if isinstance(size, int) and 0 < size < longest}
    window = windows.pop("sliding_window", None)

    # A test on a few tokens cannot detect these cases.
    if probe.source.kind == "encoder-decoder":
        return "it is an encoder-decoder model"
    if type(model.get_output_embeddings()) is not nn.Linear:
        return "its output layer is not a plain linear one"
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has layers of the kind {', '.join(sorted(others))}"
    if windows and kinds != {"full_attention"}:
        return "its {} of {} is shorter than the longest sequence".format(*windows.popitem())
    if not patches.trunk(model).is_backend_compatible():
        return "its attention cannot be replaced"
    if not window:
        return _try(probe)

    # A few tokens never reach the end of a real window. So try a tiny one, and see that it has an effect.
    with _narrowed_window(model):
        narrow = Probe(model, probe.source, probe.tokenizer, probe.tolerance)
        ignored = window > TRIAL_WINDOW and same_logits(narrow.expected, probe.expected, probe.tolerance)
        if ignored and kinds != {"full_attention"}:
            return f"its sliding_window of {window} cannot be checked"
        reason = _try(narrow)
    probe.cache_elements = narrow.cache_elements
    return reason


@contextmanager
def _narrowed_window(model: PreTrainedModel) -> Iterator[None]:
    trunk = patches.trunk(model)
    own = trunk.config.sliding_window
    holders = [x for x in (trunk.config, *trunk.modules()) if getattr(x, "sliding_window", None) == own]
    try:
        for holder in holders:
            holder.sliding_window = TRIAL_WINDOW
        yield
    finally:
        for holder in holders:
            holder.sliding_window = own


class _Decoder:
    """The paged cache in the form that the probe tests: the probe passes a token for every row, and no row finishes."""

    def __init__(self, runner: Runner, episodes: Sequence[Episode]) -> None:
        self.runner = runner
        runner.scheduler.submit(new_rows(episodes), len(episodes))
        self.rows, self.logits = runner.step(NEW_TOKENS)

    def advance(self, tokens: Tensor, finished: Sequence[bool]) -> None:
        for row, token in zip(self.rows, tokens.tolist(), strict=True):
            row.tokens.append(token)
        self.rows, self.logits = self.runner.step(NEW_TOKENS)


def _try(probe: Probe) -> str | None:
    model, device = probe.model, probe.model.device

    def packed() -> Tensor:
        tree, predictors = pack(probe.episodes)
        inputs = {"input_ids": tree.ids[None].to(device), "position_ids": tree.positions[None].to(device)}
        inputs |= image_inputs(model, probe.tokenizer, probe.episodes, inputs["input_ids"])
        inputs["layout"] = PackedLayout(tree.ends, device)  # type: ignore[assignment]
        return logits_and_hidden(model, inputs, predictors.to(device))[0].view_as(probe.expected)

    original = patches.trunk(model).config._attn_implementation
    patches.install(model)
    runner = Runner(model, budget=64)
    decoder = partial(_Decoder, runner)
    reason = probe.mismatch(probe.tolerance, packed, lambda: probe.decoded(decoder))
    probe.cache_elements = runner.cache.elements_per_token
    if reason:
        patches.trunk(model).set_attn_implementation(original)
    return reason
