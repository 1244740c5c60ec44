"""HDF5 locks a file to read it, which some network file systems refuse."""

import errno
import os
import shutil
import subprocess
import sys

import h5py
import pytest

from tests.helpers import run_python, write_hdf5

pytestmark = pytest.mark.slow

SCRIPT = "import chunkflow, sys; print(chunkflow.open_dataset(sys.argv[1]).take([1])['x'])"


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a C compiler")
def test_a_file_system_without_locks_is_not_taken_for_another_writer(tmp_path):
    code = f"#include <errno.h>\nint flock(int f, int o) {{ errno = {errno.ENOLCK}; return -1; }}"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library := tmp_path / "no_locks.so"]
    subprocess.run(command, input=code, text=True, check=True)
    source = write_hdf5(tmp_path / "in.h5", {"x": [3, 4]})
    result = run_python("-c", SCRIPT, source, env=os.environ | {"LD_PRELOAD": str(library)})
    assert result.stdout == "[4]\n", result.stderr
    with h5py.File(source, "a"):
        assert "open for writing" in run_python("-c", SCRIPT, source).stderr
