"""An image-text model's processor. It is loaded only for the first image, since some need torchvision."""

import io
import json
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoProcessor, ProcessorMixin

from common.errors import UserError, brief, import_extra
from common.models.loader import Source, load_beside, loading

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def processor_template(source: Source) -> str | None:
    """A processor may have a chat template that its tokenizer lacks."""
    with loading(f"the chat template of {source.name}"):
        stored = (ProcessorMixin.get_processor_dict(x, revision=commit)[0] for x, commit in source.places.items())
        found = (processor.get("chat_template") for processor in stored)
        template = next(filter(None, found), None)
    return template["default"] if isinstance(template, dict) else template


def _processor_class(source: Source) -> Any:
    """The model's processor class. Its video processor is left out if torchvision is not installed."""
    if find_spec("torchvision") or type(source.config) not in PROCESSOR_MAPPING:
        return AutoProcessor
    whole = PROCESSOR_MAPPING[type(source.config)]
    parts = [name for name in whole.get_attributes() if name != "video_processor"]
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda cls: parts)})


def load_processor(source: Source, options: str) -> Any:
    import_extra("PIL", "pillow", "A prompt with an image")
    with loading("--processor-options as a JSON object"):
        parsed = dict(json.loads(options or "{}"))
    try:
        return load_beside(source, _processor_class(source), **parsed)
    except (UserError, ImportError):
        import_extra("torchvision", "torchvision", f"The processor of {source.name}")
        raise


def open_images(images: Sequence[str | bytes]) -> list[Any]:
    from PIL import Image, ImageOps

    try:
        opened = [Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) for image in images]
        upright = [ImageOps.exif_transpose(image).convert("RGBA") for image in opened]
        # A transparent pixel is usually stored as black, and is meant to be seen on white.
        return [Image.alpha_composite(Image.new("RGBA", x.size, "white"), x).convert("RGB") for x in upright]
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read an image: {brief(error)}") from None
