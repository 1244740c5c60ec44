"""The examples, and the code in the README and the docs, run as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples.sample import write_sample
from tests.helpers import ROOT, run_python

EXAMPLES = {
    "convert_hdf5": "Synthetic reviews",
    "lazy_partitions": "range(1750, 2000)",
    "recommender_loader": "epoch 2: 8 batches, 2000 rows",
    "demo": "0.0 MiB read from the store",
}
CODE = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if CODE.search(page.read_text())
]


@pytest.mark.parametrize("name", [p.stem for p in ROOT.glob("examples/*.py") if p.stem != "sample"])
def test_example(name):
    result = run_python(ROOT / "examples" / f"{name}.py")
    assert (result.returncode, result.stderr) == (0, "")
    assert EXAMPLES[name] in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """Blocks marked `python` or `sh` run in order, beside a `train.h5`. `bash` ones do not."""
    write_sample(tmp_path / "train.h5", rows=600)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for language, code in CODE.findall(page.read_text()):
        if language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            exec(compile(code, str(page), "exec"), names)
