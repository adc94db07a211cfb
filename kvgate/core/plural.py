"""A number with its noun, as messages write it."""


def count(number: int, noun: str) -> str:
    """Return text such as "1 query" or "1,024 queries"."""
    if number == 1:
        return f"1 {noun}"
    plural = f"{noun[:-1]}ies" if noun.endswith("ry") else f"{noun}s"
    return f"{number:,} {plural}"
