"""Parses untrusted JSON, within limits on its depth and size."""

import json
import math
from typing import Any

import numpy as np

from leadout.server.settings import MAX_CONTAINERS, MAX_NESTING, MAX_VALUES

_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"


class TooLargeError(ValueError):
    """The message continues a sentence, as in "has over 10 values"."""


def strict_json(text: str | bytes, repairs: bool = False) -> Any:
    """As `json.loads`, but what could not be written back as JSON is a ValueError too.

    With `repairs`, the escape of a lone surrogate becomes U+FFFD.
    """
    if len(text) > MAX_NESTING:
        _check_shape(text if isinstance(text, bytes) else text.encode(errors="replace"))
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        text.encode()  # raises for a lone surrogate
        data = json.loads(text, parse_float=_finite, parse_constant=_finite)
        if "\\ud" in text or "\\uD" in text:  # a surrogate's escape; writing back finds a lone one
            written = json.dumps(data, ensure_ascii=False)
            units = written.encode("utf-16", "surrogatepass" if repairs else "strict")
            data = json.loads(units.decode("utf-16", "replace")) if repairs else data
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeEncodeError:
        raise ValueError("it holds a lone surrogate") from None
    return data


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def _check_shape(text: bytes) -> None:
    """Checks the limits before parsing, by counting punctuation. NumPy releases the GIL for it."""
    chars = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = chars[~np.logical_xor.accumulate(chars == ord('"'))]
    opens = (outside == ord("{")) | (outside == ord("["))
    brackets = opens[opens | (outside == ord("}")) | (outside == ord("]"))]
    if np.where(brackets, 1, -1).cumsum().max(initial=0) > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    if np.count_nonzero(opens) > MAX_CONTAINERS:
        raise TooLargeError(f"has over {MAX_CONTAINERS:,} objects and arrays")
    if np.count_nonzero((outside == ord(",")) | (outside == ord(":"))) > MAX_VALUES:
        raise TooLargeError(f"has over {MAX_VALUES:,} keys and values")
