"""Draw a small picture task into a folder: `python examples/pictures.py FOLDER`."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple", "black", "yellow", "pink")
QUESTION = "What color is the shape? Answer in one word."
SIZE = 128


def write(folder: Path, split: str, count: int) -> None:
    rng = random.Random(split)
    (folder / split).mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.jsonl").open("w") as file:
        for number in range(count):
            image, colour = Image.new("RGB", (SIZE, SIZE), "white"), rng.choice(COLOURS)
            circle = (rng.randint(48, 80), rng.randint(48, 80), rng.randint(28, 46))
            ImageDraw.Draw(image).regular_polygon(circle, rng.randint(3, 8), rng.randrange(90), fill=colour)
            image.save(folder / split / f"{number}.png")
            row = {"image": f"{split}/{number}.png", "question": QUESTION, "answer": colour}
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    write(Path(sys.argv[1]), "train", 400)
    write(Path(sys.argv[1]), "test", 100)
