"""Write noisy images of bars and boxes, with their labels: python examples/shapes.py shapes.h5."""

import sys

import h5py
import numpy as np

ROWS, SIDE = 20_000, 32
SHAPES = {"flat bar": (2, 16), "upright bar": (16, 2), "box": (10, 10)}

random = np.random.default_rng(0)
labels = np.sort(random.integers(len(SHAPES), size=ROWS))  # as collected: one kind after another
images = random.integers(0, 100, (ROWS, SIDE, SIDE), np.uint8)
for image, (height, width) in zip(images, np.array(list(SHAPES.values()))[labels], strict=True):
    top, left = random.integers(SIDE - height), random.integers(SIDE - width)
    image[top : top + height, left : left + width] = 255

with h5py.File(sys.argv[1], "w") as file:
    file.create_dataset("image", data=images, compression="gzip")
    file["label"] = labels
    file.attrs["classes"] = list(SHAPES)
