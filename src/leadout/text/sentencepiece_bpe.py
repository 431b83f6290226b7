"""SentencePiece's BPE, which merges by the score of the result.

The tokenizers library ranks pairs instead, and so breaks ties between equal scores differently.
"""

import heapq
from collections.abc import Iterator, Mapping


def merge_by_score(text: str, scores: Mapping[str, float]) -> Iterator[str]:
    """Join neighbours, best score first and leftmost among equals, until no pair is a token."""
    length = len(text)
    end_of = list(range(1, length + 1))  # by a piece's start; 0 once it has joined its left
    start_before = list(range(-1, length))
    candidates: list[tuple[float, int, int, int]] = []

    def offer(start: int) -> None:
        if start >= 0 and (middle := end_of[start]) < length:
            score = scores.get(text[start : end_of[middle]])
            if score is not None:
                heapq.heappush(candidates, (-score, start, middle, end_of[middle]))

    for start in range(length):
        offer(start)
    while candidates:
        _, start, middle, end = heapq.heappop(candidates)
        if end_of[start] == middle and end_of[middle] == end:
            end_of[start], end_of[middle], start_before[end] = end, 0, start
            offer(start_before[start])
            offer(start)
    return (text[start:end] for start, end in enumerate(end_of) if end)
