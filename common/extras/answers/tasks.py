"""Tasks that are generated rather than downloaded. Held-out rows never occur in training."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from common.data.readers import Row, Rows

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def arithmetic(held_out: bool) -> list[Row]:
    """Two-digit sums and differences. Each row also has scored completions, for gpo.py."""
    rng = random.Random(0)
    # Split by the pair of numbers, so that 12 + 34 is not trained on while 34 + 12 is held out.
    pairs = [(a, b) for a in range(10, 100) for b in range(10, a + 1)]
    rng.shuffle(pairs)
    rows = []
    for a, b in pairs[:100] if held_out else pairs[100:]:
        for sign, answer in (("+", a + b), ("-", a - b)):
            sum_ = f"{b} + {a}" if sign == "+" and rng.random() < 0.5 else f"{a} {sign} {b}"
            wrong = abs(answer + rng.choice([-10, -1, 1, 10]))
            wrong += wrong == answer
            row: Row = {"question": f"What is {sum_}?", "answer": str(answer), "rewards": [1, 0, 0, 0]}
            misses = [f"The answer is {wrong}.", f"{sum_} = {wrong}.", f"To find {sum_}, we need to work step by step."]
            rows.append(row | {"completions": [f"The answer is {answer}.", *misses]})
    return rows


def sentiment(held_out: bool) -> list[Row]:
    """Openings of reviews that could continue positively or negatively."""
    things = [
        "film",
        "book",
        "album",
        "play",
        "game",
        "series",
        "restaurant",
        "hotel",
        "concert",
        "sequel",
        "novel",
        "show",
    ]
    frames = [
        *(
            "This {} is",
            "The {} was",
            "I thought the {}",
            "Overall, the {}",
            "Honestly, this {}",
            "My friends said the {}",
        ),
        *("After an hour, the {}", "What struck me about the {}", "I expected this {} to", "In the end, the {} felt"),
        *("The first thing to say about this {}", "Compared with the last one, this {}", "I have to admit that the {}"),
        *(
            "For the price, the {}",
            "Critics called the {}",
            "Looking back, the {}",
            "To me, the whole {}",
            "It is a {} that",
        ),
        *("Everyone asks whether the {}", "My verdict on the {}:"),
    ]
    openings = [frame.format(thing) for frame, thing in product(frames, things)]
    random.Random(0).shuffle(openings)
    return [{"prompt": opening} for opening in (openings[:64] if held_out else openings[64:])]


@dataclass(frozen=True)
class BuiltinTask:
    rows: Callable[[bool], list[Row]]
    reward: str
    max_new_tokens: int

    def numbered(self, held_out: bool) -> Rows:
        return ((f"{self.rows.__name__}, row {n}", row) for n, row in enumerate(self.rows(held_out), 1))


TASKS = {  # common/parts.py lists these names too
    "arithmetic": BuiltinTask(arithmetic, "finished_answer", 16),
    "sentiment": BuiltinTask(sentiment, f"model:{SENTIMENT_MODEL}:POSITIVE", 20),
}
