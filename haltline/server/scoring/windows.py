"""Cut a long run of tokens into windows that overlap by a quarter or more."""


def capacity(size: int, count: int) -> int:
    """How many tokens `count` windows cover."""
    return size + (count - 1) * _stride(size)


def windows(ids: list[int], size: int) -> list[list[int]]:
    # The last one ends with the text, so that no short scrap is judged out of its context.
    last = max(len(ids) - size, 0)
    return [ids[start : start + size] for start in (*range(0, last, _stride(size)), last)]


def _stride(size: int) -> int:
    return size - size // 4
