"""A sequence classifier as a reward function."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from common import ranks
from common.chat.messages import text_of
from common.chat.tokenizer import Tokenizer
from common.episodes import Message
from common.errors import require
from common.models.batches import padded
from common.models.loader import Source, loading

BATCH_TOKENS = 4096


class RewardModel:
    """`ID` scores with the model's single output, and `ID:LABEL` with that label's probability."""

    def __init__(self, spec: str, trust_remote_code: bool = False, precision: str = "auto") -> None:
        self.dtype = ranks.compute_dtype(precision)
        name, label = spec.rsplit(":", 1) if ":" in spec and not Path(spec).is_dir() else (spec, "")
        self.name = Path(name).name
        self.source = Source(name, trust_remote_code)
        self._place = str(Path(name).resolve()) if Path(name).is_dir() else name  # another reward may change folder
        self.tokenizer = Tokenizer(self.source)
        self.tokenizer.inner.truncation_side = "left"  # the reply is at the end
        labels = self.source.config.id2label
        matches = [i for i, text in labels.items() if label.casefold() in (text.casefold(), str(i))]
        fix = f"Choose one as model:{name}:LABEL."
        require(
            matches or (not label and len(labels) == 1), f"{name} has the labels {', '.join(labels.values())}. {fix}"
        )
        self.label = matches[0] if matches else None

    @property
    def nbytes(self) -> int:
        """Of its weights, which are not loaded for this."""
        with loading(f"the reward model {self.source.name}"), torch.device("meta"):
            options = {"dtype": self.dtype, "trust_remote_code": self.source.trust_remote_code}
            blank = AutoModelForSequenceClassification.from_config(self.source.config, **options)
        return sum(weight.nbytes for weight in blank.parameters())

    @cached_property
    def model(self) -> Any:
        """Loaded on first use, after the checks that need no weights."""
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape
        options = {
            "dtype": self.dtype,
            "trust_remote_code": self.source.trust_remote_code,
            "output_loading_info": True,
            "use_kernels": False,
        }
        with loading(f"the reward model {self.source.name}"):
            model, report = AutoModelForSequenceClassification.from_pretrained(self._place, **options)
        missing = sorted(report["missing_keys"])
        require(
            not missing, f"{self.source.name} is not a trained sequence classifier: it lacks {', '.join(missing[:3])}."
        )
        return model.eval().to(ranks.device())

    def _encode(self, talk: list[Message]) -> list[int]:
        tokenizer = self.tokenizer
        if tokenizer.templated:
            text = tokenizer.render(talk, open_reply=False)
        else:  # a base model's reply carries on from its prompt, with a space of its own if it wants one
            text = "\n".join(text_of(message) for message in talk[:-1]) + text_of(talk[-1])
        limit = min(tokenizer.inner.model_max_length, self.source.context)
        if tokenizer.templated:
            return tokenizer.encode(text)[-limit:]
        # The classifier's own tokens are added, and none that the text spells is taken for one.
        return tokenizer.inner(text, truncation=True, max_length=limit, split_special_tokens=True)["input_ids"]

    def _score(self, rows: list[list[int]]) -> list[float]:
        config = self.model.config.get_text_config()
        own = pad = getattr(config, "pad_token_id", None)
        if own is None:  # a decoder reads the last token that is not padding, so pad with one that ends no row
            pad = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        ids, mask = (x.to(ranks.device()) for x in padded(rows, value=pad or 0))
        config.pad_token_id = pad
        logits = self.model(input_ids=ids, attention_mask=mask).logits.float()
        config.pad_token_id = own
        if self.label is None:
            return logits[:, 0].tolist()
        independent = logits.shape[1] == 1 or config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(1))[:, self.label].tolist()

    @torch.no_grad()
    def __call__(self, conversation: list[list[Message]]) -> list[float]:
        rows = [self._encode(talk) for talk in conversation]
        waiting = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
        scores: dict[int, float] = {}
        while waiting:
            size = max(BATCH_TOKENS // len(rows[waiting[0]]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            scores.update(zip(batch, self._score([rows[i] for i in batch]), strict=True))
        return [scores[i] for i in range(len(rows))]
