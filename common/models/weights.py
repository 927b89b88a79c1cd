"""From a source to the model that a policy runs: whole or a layer at a time, and with any adapter."""

import torch
from torch import nn

from common import ranks
from common.errors import require
from common.models import loader, lora, patches
from common.models.loader import Source
from common.models.settings import ALL_LINEAR, Settings
from common.models.staging import StagedModel


def _check(source: Source, settings: Settings, frozen: bool) -> None:
    lora.check(source, settings.lora_rank)
    has_its_own = f"{source.name} is an adapter, and keeps its own targets. Leave out --lora-targets."
    require(not source.adapter or settings.lora_targets in ((), ALL_LINEAR), has_its_own)
    if source.quantised:
        already = f"{source.base} is already quantised"
        require(frozen or settings.lora_rank, f"{already}, so its weights cannot train. Pass --lora-rank.")
        require(not settings.sharded, f"{already}, and cannot be sharded. Use --parallel ddp.")


class Weights:
    """Until `settle`, the model is float32 and stock, and good for trying its architecture and nothing else."""

    def __init__(self, source: Source, settings: Settings, frozen: bool) -> None:
        _check(source, settings, frozen)
        self.settings, self.frozen = settings, frozen
        dtype = ranks.compute_dtype(settings.precision)
        shrinks = settings.sharded or (dtype != torch.float32 and (frozen or settings.lora_rank))
        # A stored adapter may change the weights under it as it loads.
        whole = not shrinks or source.adapter or source.quantised or settings.load_in_4bit
        self._staged = None if whole else StagedModel(source)
        self.model = (
            self._staged.model if self._staged else loader.load(source, dtype if settings.load_in_4bit else None)
        )
        adapted = lora.attach(self.model, source, settings.lora_rank, settings.lora_alpha, settings.lora_targets)
        self.save_adapter = adapted.save_pretrained if adapted else None
        self._fingerprint = "" if self._staged else loader.fingerprint(self.model, new_adapter=not source.adapter)

    def settle(self) -> None:
        """Give the model its final form, and all its weights unless it is to be sharded."""
        layers = loader.decoder_layers(self.model)
        if self._staged:
            self._staged.forget_borrowed()
        patches.speed_up(self.model, layers, self.settings, self.frozen)
        for block in () if self.settings.sharded else loader.blocks(self.model, layers):
            self.fill(block)

    def fill(self, block: nn.Module) -> nn.Module:
        if self._staged and self._staged.fill(block) and self.frozen:
            patches.halve_weights(block)
        return block

    def fingerprint(self) -> str:
        return self._staged.fingerprint if self._staged else self._fingerprint
