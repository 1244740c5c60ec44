"""The examples, and the code in the README and the docs, run as they are printed."""

import re

import pytest

from examples.sample import write_sample
from tests.helpers import ROOT, needs, run_python
from tests.pages import CODE

pytestmark = pytest.mark.extras

EXAMPLES = {
    "convert_hdf5": "Synthetic reviews",
    "lazy_partitions": "range(1750, 2000)",
    "recommender_loader": "epoch 2: 8 batches, 2000 rows",
    "cluster_reading": "words, 0 bytes read",
    "box_writer": "1,000 rows",
    "object_dumper": "step 120",
    "nested_pandas": "12 records",
    "demo": "0.0 MiB read from the store",
}
TRAINING = ["train_volumes", "train_cells", "train_weather", "train_episodes"]
# The frameworks' own tests run those that train, and the pages those that write a file.
OTHERS = {"sample", "shapes", "train_recommender", "train_pianoroll", "raw_files", *TRAINING}
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if CODE.search(page.read_text())
]


@pytest.mark.parametrize("name", sorted({p.stem for p in ROOT.glob("examples/*.py")} - OTHERS))
def test_example(name):
    result = run_python(ROOT / "examples" / f"{name}.py")
    assert (result.returncode, result.stderr) == (0, "")
    assert EXAMPLES[name] in result.stdout


@pytest.mark.parametrize("name", TRAINING)
def test_example_of_a_field(name):
    needs("torch")
    result = run_python(ROOT / "examples" / f"{name}.py")
    assert (result.returncode, result.stderr) == (0, "")
    assert len(re.findall(r"loss \d\.\d+", result.stdout)) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    needs(*re.findall(r"^(?:import|from) (torch\w*|tensorflow|keras|jax)", page.read_text(), re.M))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    write_sample(tmp_path / "train.h5", rows=600)
    result = run_python(ROOT / "tests" / "pages.py", page, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
