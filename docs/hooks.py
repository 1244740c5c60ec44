"""Make pages of the files that lie outside docs/, and lead the links to them there."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "LICENSE": "licence.md"}
LINK = re.compile(r"(?<=\]\()(?:\.\./|docs/)?([\w./-]+)(?=[#)])")


def on_files(files, config):
    for name, page in PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text()))
    sections = [
        f"## {path.name} {{#{path.stem}}}\n\n```python\n{path.read_text()}```\n"
        for path in sorted(ROOT.glob("examples/*.py"))
    ]
    files.append(
        File.generated(config, "examples.md", content="\n".join(["# Examples", *sections]))
    )
    return files


def on_page_markdown(markdown, **_):
    return LINK.sub(lambda link: _place_in_site(link[1]), markdown)


def _place_in_site(target):
    if example := re.fullmatch(r"examples(?:/(\w+)\.py)?", target):
        return f"examples.md#{example[1] or 'examples'}"
    return PAGES.get(target, target)
