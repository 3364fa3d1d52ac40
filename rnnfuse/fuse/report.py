"""Says what became of a loop: in `explain`, in a warning, or in a forced backend's error."""

from rnnfuse.backends import selection
from rnnfuse.fuse.site import Site
from rnnfuse.runtime import reporting
from rnnfuse.scan.unfusable import Unfusable

LONG = 16  # steps in Python that deserve a warning


class Reporter:
    def __init__(self, site: Site) -> None:
        self._site, self._has_warned = site, False

    def report(
        self, length: int, fused: int, refusal: Unfusable | None, is_time_loop: bool
    ) -> None:
        """After a run of `length` steps, of which some were `fused`."""
        site, origin = self._site, self._site.origin
        if refusal:  # its remedy may speak of a call that the user has not written
            remedy = refusal.remedy.replace("`scan`", "the loop")
            refusal = Unfusable(refusal.problem, remedy, refusal.origin)
        is_dry_run = reporting.current.dry_run is not None
        if is_dry_run:
            outcome = _outcome(length, fused, refusal)
            reporting.note(f"{origin.file}:{origin.line}: `{site.header}`: {outcome}")
        if not (refusal and is_time_loop):
            return
        if not fused:
            selection.refuse_forced(refusal.message(origin, "so this loop cannot be fused"))
        if length - fused >= LONG and not (is_dry_run or self._has_warned):
            line = reporting.SourceLine(
                origin.file, origin.line, site.source.globals.get("__name__")
            )
            reporting.warn(refusal.message(origin, "so this loop runs in Python"), line)
            self._has_warned = True


def _outcome(length: int, fused: int, refusal: Unfusable | None) -> str:
    count = f"{fused} of {length} steps are fused"
    if refusal:
        return refusal.message(None, f"so only {count}" if fused else "so it runs as written")
    if fused:
        return count
    if not length:
        return "it is empty, or is not over numbers or tensors, so it runs as written."
    if selection.current.forced == selection.REFERENCE:
        return "the reference backend is forced, so it runs as written."
    return "a kernel would not gain at this size, so it runs as written."
