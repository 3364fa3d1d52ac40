"""What `rnnfuse.explain` says of a fused step."""

from collections import Counter
from contextlib import suppress

from rnnfuse import disk_cache
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.graph import VIEWS, Node
from rnnfuse.scan.runtime.kernel import Settings
from rnnfuse.scan.runtime.program import Program


def explained(program: Program, given: Arguments, settings: Settings) -> str:
    kernel = program.prepare(settings).explain(given)
    return "\n".join(
        [
            f"scan, {given.steps} steps x batch {settings.batch}, {kernel.place}",
            f"  once: {_listed(program.once)}",
            f"  over the sequence, before: {_listed(program.before)}",
            f"  fused, {kernel.contents}",
            f"  over the sequence, after: {_listed(program.after)}",
            f"  source: {_written(kernel.source)}",
        ]
    )


def _listed(nodes: list[Node]) -> str:
    counts = Counter(node.name for node in nodes if node.name not in VIEWS)
    return ", ".join(name + f" x {n}" * (n > 1) for name, n in counts.items()) or "nothing"


def _written(source: str) -> str:
    path = disk_cache.folder() / f"step_{disk_cache.digest(source)[:16]}.h"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        return str(path)
    return f"\n{source}"
