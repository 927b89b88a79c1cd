"""A sequence classifier as a reward function."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from common import ranks
from common.chat.messages import text_of
from common.chat.reasoning import THINK, after_thought, with_thought
from common.chat.tokenizer import Tokenizer
from common.episodes import Message
from common.errors import require
from common.models.batches import padded
from common.models.loader import loading

BATCH_TOKENS = 4096
Inputs = dict[str, list[int]]  # `input_ids`, and `token_type_ids` if the model tells the texts of a pair apart by them


def _without_reasoning(messages: list[Message], prompt_text: str) -> list[Message]:
    """The conversation as its user would see it. The prompt may have opened the completion's thought."""
    opening = THINK.open if prompt_text.rstrip().endswith(THINK.open) else ""
    shown = []
    for message in messages:
        if message["role"] == "assistant":
            text = opening + text_of(message) if message is messages[-1] else text_of(message)
            message = with_thought(message, "") | {"content": after_thought(text)}
        shown.append(message)
    return shown


class RewardModel:
    """`ID` scores with the model's single output, and `ID:LABEL` with that label's probability."""

    def __init__(
        self, spec: str, trust_remote_code: bool = False, precision: str = "auto", continues: bool = True
    ) -> None:
        """`continues` says that a completion continues its prompt's text, as a base model's does."""
        self.continues = continues
        self._options = {"dtype": ranks.compute_dtype(precision), "trust_remote_code": trust_remote_code}
        name, label = spec.rsplit(":", 1) if ":" in spec and not Path(spec).is_dir() else (spec, "")
        self.name = Path(name).name
        self._place = str(Path(name).resolve()) if Path(name).is_dir() else name  # another reward may call chdir
        self.tokenizer = Tokenizer(name, trust_remote_code=trust_remote_code)
        self.source = self.tokenizer.source
        self.tokenizer.inner.truncation_side = "left"  # the completion is at the end
        labels = self.source.config.id2label
        matches = [i for i, text in labels.items() if label.casefold() in (text.casefold(), str(i))]
        problem = f"{name} has the labels {', '.join(labels.values())}. Choose one as model:{name}:LABEL."
        if self.source.adapter:  # these labels are its base model's
            problem = (
                f"{name} is an adapter, which does not record its labels. Load it on its base model with the right "
                "num_labels, merge it with peft's merge_and_unload(), and save the result with its tokenizer."
            )
        require(matches or (not label and len(labels) == 1), problem)
        self.label = matches[0] if matches else None
        # TRL's RewardTrainer trains a single output on plain texts that end with the EOS token.
        inner = self.tokenizer.inner
        ends_itself = inner("a", return_special_tokens_mask=True)["special_tokens_mask"][-1]  # as with BERT's [SEP]
        self._end = [inner.eos_token_id] if len(labels) == 1 and inner.eos_token and not ends_itself else []

    @property
    def nbytes(self) -> int:
        """The size of the weights, found without loading them."""
        with loading(f"the reward model {self.source.name}"), torch.device("meta"):
            blank = AutoModelForSequenceClassification.from_config(self.source.config, **self._options)
        return sum(weight.nbytes for weight in blank.parameters())

    @cached_property
    def model(self) -> Any:
        """Loaded on first use, after the checks that need no weights."""
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN attention builds a new plan for each input shape
        with loading(f"the reward model {self.source.name}"):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self._place, revision=self.source.commit, output_loading_info=True, use_kernels=False, **self._options
            )
        missing = sorted(report["missing_keys"])
        require(
            not missing, f"{self.source.name} is not a trained sequence classifier: it lacks {', '.join(missing[:3])}."
        )
        return model.eval().to(ranks.device())

    def _encode(self, messages: list[Message], prompt_text: str) -> Inputs:
        tokenizer, inner = self.tokenizer, self.tokenizer.inner
        limit, shown = min(inner.model_max_length, self.source.context), _without_reasoning(messages, prompt_text)
        if tokenizer.templated:
            return {"input_ids": tokenizer.encode(tokenizer.render(shown, open_reply=False))[-limit:]}
        prompt, reply = tokenizer.render(shown[:-1]), text_of(shown[-1])
        if self.continues and reply == text_of(messages[-1]):  # it starts with a space of its own, if it needs one
            texts = [[prompt + reply]]
        elif inner.num_special_tokens_to_add(pair=True) > inner.num_special_tokens_to_add():
            texts = [[prompt], [reply]]
        else:  # this tokenizer would put nothing between the texts of a pair
            texts = [[f"{prompt}\n{reply}"]]
        # The tokenizer adds its special tokens. One that is typed in the text stays plain text.
        encoded = inner(*texts, truncation=True, max_length=limit - len(self._end), split_special_tokens=True)
        inputs = {"input_ids": encoded["input_ids"][0] + self._end}
        if len(texts) == 2 and getattr(self.source.config, "type_vocab_size", 0) > 1 and "token_type_ids" in encoded:
            inputs["token_type_ids"] = encoded["token_type_ids"][0] + [1] * len(self._end)
        return inputs

    def _score(self, batch: list[Inputs]) -> list[float]:
        rows = [inputs["input_ids"] for inputs in batch]
        config = self.model.config.get_text_config()
        own = pad = getattr(config, "pad_token_id", None)
        if own is None:  # a decoder scores the last non-padding token, so pad with an id that ends no row
            pad = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        ids, mask = (x.to(ranks.device()) for x in padded(rows, value=pad or 0))
        tensors = {"input_ids": ids, "attention_mask": mask}
        if any("token_type_ids" in inputs for inputs in batch):
            types = [inputs.get("token_type_ids", [0] * len(inputs["input_ids"])) for inputs in batch]
            tensors["token_type_ids"] = padded(types, value=0)[0].to(ranks.device())
        config.pad_token_id = pad
        logits = self.model(**tensors).logits.float()
        config.pad_token_id = own
        if self.label is None:
            return logits[:, 0].tolist()
        independent = logits.shape[1] == 1 or config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(1))[:, self.label].tolist()

    @torch.no_grad()
    def __call__(self, conversation: list[list[Message]], prompt_text: Sequence[str] = ()) -> list[float]:
        rows = list(map(self._encode, conversation, prompt_text or [""] * len(conversation)))
        waiting = sorted(range(len(rows)), key=lambda i: -len(rows[i]["input_ids"]))
        scores: dict[int, float] = {}
        while waiting:
            size = max(BATCH_TOKENS // len(rows[waiting[0]]["input_ids"]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            scores.update(zip(batch, self._score([rows[i] for i in batch]), strict=True))
        return [scores[i] for i in range(len(rows))]
