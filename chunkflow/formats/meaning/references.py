"""HDF5's references to some rows of an array."""

import json
from collections.abc import Iterator

import numpy as np

from chunkflow.formats.meaning.unmarked import start_of
from chunkflow.model.forms import Reference
from chunkflow.model.tree import Leaf, Source


def region_references(source: Source) -> Iterator[tuple[str, str]]:
    """Yield each holder of such references with their target. Of an array, the start is read."""
    for path, node in source.nodes.items():
        texts = {
            f"/{path}@{name}": np.ravel(attribute.plain)
            for name, attribute in node.attributes.items()
            if attribute.note.get("dtype") == "reference"
        }
        if isinstance(node, Leaf) and isinstance(node.array.form, Reference):
            texts[f"/{path}"] = node.array.form.present(start_of(node.array))
        for holder, references in texts.items():
            regions = (json.loads(text) for text in map(str, references.flat) if text[:1] == "{")
            for region in regions:
                if region.keys() & {"points", "hyperslab", "blocks"}:
                    yield holder, region["path"][1:]
