"""Draw a small picture task into a folder: `python examples/pictures.py FOLDER`."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "How many circles are there? Answer with a digit."
SIZE = 128


def write(folder: Path, split: str, count: int) -> None:
    rng = random.Random(split)
    (folder / split).mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.jsonl").open("w") as file:
        for number in range(count):
            image, circles = Image.new("RGB", (SIZE, SIZE), "white"), rng.randint(1, 4)
            for cell in rng.sample(range(9), circles):  # in a three by three grid, so that none overlap
                centre = [22 + 42 * index + rng.randint(-3, 3) for index in divmod(cell, 3)]
                ImageDraw.Draw(image).circle(centre, rng.randint(12, 17), fill=rng.choice(COLOURS))
            image.save(folder / split / f"{number}.png")
            row = {"image": f"{split}/{number}.png", "question": QUESTION, "answer": circles}
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    write(Path(sys.argv[1]), "train", 400)
    write(Path(sys.argv[1]), "test", 100)
