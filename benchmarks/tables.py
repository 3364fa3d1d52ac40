"""Tables of text, as Markdown."""

from collections.abc import Iterable

Table = Iterable[list[str]]  # the headings, then each row


def markdown(table: Table) -> str:
    """The first column is aligned left, and the others right."""
    headings, *rows = table
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
