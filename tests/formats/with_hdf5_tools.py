"""Remedies that need HDF5's own programs. `.ci/conda` has them, and names this file to pytest."""

import re
import shlex
import subprocess

import numpy as np
import pytest

import chunkflow
from tests.formats.test_hdf5_builds import write_family
from tests.helpers import assert_same


@pytest.mark.parametrize("rows", [10, 50_000])
def test_a_family_becomes_one_file_as_its_refusal_says(tmp_path, rows):
    write_family(tmp_path / "part %02d.h5", np.arange(rows))
    with pytest.raises(chunkflow.ChunkflowError) as error:
        chunkflow.open_dataset(tmp_path / "part 00.h5")
    command = shlex.split(re.search("`(.*)`", str(error.value))[1])
    subprocess.run(command, cwd=tmp_path, check=True)
    ds = chunkflow.open_dataset(tmp_path / command[-1])
    assert_same(ds.take(slice(None))["x"], np.arange(rows))
