"""How many draft nodes each request may have verified in one step."""


def nodes_per_request(cheap_rows: int, decoding: int, fixed: int | None) -> int:
    """Share out the rows that cost almost nothing. Under load that leaves none for drafts."""
    return max(0, cheap_rows // max(1, decoding) - 1) if fixed is None else fixed


def nodes_that_fit(nodes: int, length: int, context: int) -> int:
    """No draft may lie past the end of the context."""
    return min(nodes, context - length)
