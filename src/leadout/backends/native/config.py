"""Reads and validates a checkpoint's config, which is untrusted."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from leadout.errors import LeadoutError, NotNativeError

T = TypeVar("T")
MAX_SIZE = 1 << 24


class Config:
    def __init__(
        self, values: Mapping[str, Any], model: str, way_out: str = "use backend=torch"
    ) -> None:
        """`way_out` is the advice for a feature that is not implemented."""
        self._values, self._model, self._way_out = values, model, way_out

    def with_defaults(self, defaults: Mapping[str, object]) -> "Config":
        """Fills in the keys that are missing. A key that is set to null stays null."""
        return Config({**defaults, **self._values}, self._model, self._way_out)

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def size(
        self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.invalid(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not (0 < value < 1e30 and math.isfinite(value)):
            self.invalid(key, "a positive number")
        return float(value)

    def numbers(self, key: str, default: list[int]) -> list[int]:
        value = self.get(key, default)
        if not (isinstance(value, list) and all(isinstance(item, int) for item in value)):
            self.invalid(key, "a list of whole numbers")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.invalid(key, "true or false")
        return value

    def choice(self, key: str, default: str, known: Mapping[str, T]) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in known:
            self.unsupported(key, f"it takes {', '.join(known)}")
        return known[value]

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            self.invalid(key, "an object")
        return Config(value, self._model, self._way_out)

    def only(self, **supported: object) -> None:
        """Refuse features that are set to anything but the one value that is implemented."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                self.unsupported(key, f"it takes only {value}")

    def unsupported(self, key: str, instead: str) -> NoReturn:
        raise NotNativeError(
            f"{self._model}: the native backend does not implement {key} = {self._shown(key)} in "
            f"the config ({instead}); {self._way_out}"
        )

    def invalid(self, key: str, wanted: str) -> NoReturn:
        raise LeadoutError(
            f"{self._model}: {key} in the config is {self._shown(key)}, but must be {wanted}; "
            "restore the model's own config"
        )

    def _shown(self, key: str) -> str:
        return repr(self._values[key])[:80] if key in self._values else "missing"
