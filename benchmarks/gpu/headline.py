"""The first table of GPU timings, for docs/benchmarks.md."""

from collections.abc import Sequence

from rnnfuse.bench.rows import OURS, Row

_PEER_NAMES = {"torch.nn": "cuDNN", "eager-graph": "the loop in a CUDA graph"}


def table(rows: Sequence[Row]) -> str:
    lines = [
        "| Steps x batch, width | rnnfuse | Peer | Speed-up | Over |",
        "|---|--:|--:|--:|---|",
    ]
    for row in rows:
        w, peer = row.workload, row.fastest_peer
        name = f"{w.cell.upper()} {w.mode}, {w.steps} x {w.batch}, {w.hidden}, {w.dtype}"
        cells = ["not timed", "-", "-", "-"]
        if peer:
            times = (f"{1e3 * row.timings[who].median:.2f} ms" for who in (OURS, peer))
            cells = [*times, f"{row.speedup(peer):.1f}x", _PEER_NAMES[peer]]
        lines.append(f"| {' | '.join([name, *cells])} |")
    return "\n".join(lines)
