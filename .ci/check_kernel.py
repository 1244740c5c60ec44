"""Fail unless the installed chunkflow has this kernel: check_kernel.py compiled|numpy.

An installation passes over a kernel that does not compile, and so does the kernel over libraries
that hide their C functions. Both would show only as a loss of speed.
"""

import sys

from chunkflow import kernel

found = "compiled" if kernel.is_compiled else "numpy"
if [found] != sys.argv[1:]:
    sys.exit(f"The kernel in {kernel.__path__[0]} is {found}, not {' '.join(sys.argv[1:])}.")
if not kernel.takes_chunks():
    sys.exit("The kernel cannot reach the C functions of google-crc32c and numcodecs.")
