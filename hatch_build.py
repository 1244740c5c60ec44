"""Compile the kernel for a wheel or an editable install, or leave its NumPy twin to do the work."""

import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import CCompilerError, ExecError, PlatformError

KERNEL = Path("chunkflow/kernel")
LIBRARY = KERNEL / "_compiled.abi3.so"
OLDEST_PYTHON = "cp311"  # as Py_LIMITED_API in kernel.h


class KernelHook(BuildHookInterface):
    def initialize(self, version, build_data):
        # Several environments may be installing one checkout while others import it. So each
        # builds in a folder of its own, from which the finished file is moved in one step.
        is_editable = version == "editable"
        self._folder = TemporaryDirectory(prefix=".kernel-", dir=KERNEL if is_editable else None)
        try:
            built = compile_kernel(self._folder.name)
        except (CCompilerError, ExecError, OSError, PlatformError) as error:
            self.app.display_warning(f"The kernel did not compile, so NumPy stands in: {error}")
            if is_editable:
                LIBRARY.unlink(missing_ok=True)  # it may be of other sources
            return
        if is_editable:
            built.replace(LIBRARY)
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"{OLDEST_PYTHON}-abi3-{platform}")
        build_data["force_include"][str(built)] = LIBRARY.as_posix()

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()


def compile_kernel(folder):
    """setuptools knows this Python's compiler and flags, and honours CC, CFLAGS and ARCHFLAGS."""
    extension = Extension(
        "_compiled",
        sorted(map(str, KERNEL.glob("*.c"))),
        extra_compile_args=["-O2", "-fvisibility=hidden"],
        py_limited_api=True,
    )
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = folder
    command.ensure_finalized()
    command.run()
    return Path(command.get_ext_fullpath(extension.name)).resolve()
