"""Run the code of a page in order: the blocks marked `python` or `sh`, and not the `bash` ones."""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

CODE = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)

if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    warnings.filterwarnings("error", module=r"chunkflow\.|page")
    names = {"__name__": "page"}
    for language, code in CODE.findall(Path(sys.argv[1]).read_text()):
        if language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            exec(compile(code, sys.argv[1], "exec"), names)
