import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import rnnfuse

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
CODE = {
    name: blocks
    for name, page in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.filterwarnings("error:rnnfuse.fuse left alone")
@pytest.mark.parametrize("name", CODE)
def test_the_code_of_a_page_runs_from_top_to_bottom(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real module, as a script has: torch 2.11 imports a function's module to find its globals.
    module = ModuleType(tmp_path.name)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    try:
        for number, block in enumerate(CODE[name]):
            path = tmp_path / f"block{number}.py"  # `fuse` reads its source
            path.write_text(block)
            exec(compile(block, path, "exec"), vars(module))
    finally:
        rnnfuse.disable()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
