"""All that the rest of `common` uses of this folder. A script passes it in, as `Settings(fast_path=FastPath())`."""

from common import ranks
from common.fast import admission, packing, patches
from common.fast.cpu import heap, linear
from common.fast.engine import Engine
from common.models.settings import Settings
from common.sampling.probe import Probe


class FastPath:
    """`SpeedUp` in models/settings.py says what each method does."""

    try_to_admit = staticmethod(admission.try_to_admit)
    patch = staticmethod(patches.speed_up)
    queue = staticmethod(packing.queue)
    inputs = staticmethod(packing.inputs)
    packed_weights = staticmethod(linear.packed_weights)

    def __init__(self) -> None:
        """Make it before any data or model is loaded, because it changes how the process allocates memory."""
        if ranks.platform() == "cpu":
            heap.retain()

    def sampler(self, probe: Probe, settings: Settings) -> Engine:
        return Engine(probe.model, probe.tokenizer, settings, probe.cache_elements)
