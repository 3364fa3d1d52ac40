"""Imports point one way, and private PyTorch and Linux each stay in their file."""

import ast
import graphlib
import re
from pathlib import Path

import rnnfuse

ROOT = Path(rnnfuse.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
# As in docs/internals/architecture.md. Each may import those after it.
ORDER = """
    __main__ cli bench rnnfuse quantisation fuse convert operators functional modules scan runtime
    export backends accuracy layer cells reference disk_cache torch_private system version
""".split()  # noqa: SIM905


def imports(module):
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            children = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {c if c in SOURCES or c == "rnnfuse._cpu" else node.module for c in children}
        elif isinstance(node, ast.Constant) and node.value in SOURCES and "." in node.value:
            found.add(node.value)  # for `import_module`
    return found & set(SOURCES) - {module}


def test_imports_have_no_cycle_and_point_down():
    graph = {module: imports(module) for module in SOURCES}
    graphlib.TopologicalSorter(graph).prepare()

    def rank(module):
        return ORDER.index(module.split(".")[:2][-1])

    assert [(a, b) for a, below in graph.items() for b in below if rank(a) > rank(b)] == []


def test_private_torch_stays_in_one_file():
    private = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|\._(parameters|modules|\w+_hooks|\w+_weights)\b"
    )
    uses = [
        f"{module}: {line.strip()}"
        for module, path in SOURCES.items()
        for line in path.read_text().splitlines()
        if module != "rnnfuse.torch_private" and private.search(line.replace("_script_", "script"))
    ]
    assert uses == []


def test_linux_stays_in_one_file_for_each_language():
    python = re.compile(r"/proc/|/sys/|os\.sched_|\.so\b|CDLL\(")
    assert [name for name, path in SOURCES.items() if python.search(path.read_text())] == [
        "rnnfuse.system"
    ]
    native = re.compile(r"#include <(sys/\w+|unistd|sched|dlfcn|pthread|fcntl)\.h>")
    files = [path for path in (ROOT.parent / "csrc").rglob("*") if path.suffix in (".h", ".cpp")]
    assert [path.name for path in files if native.search(path.read_text())] == ["system.cpp"]
