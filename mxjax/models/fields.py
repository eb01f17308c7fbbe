"""Values from a model's configuration, checked as they are read."""

import dataclasses
import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NoReturn


@dataclasses.dataclass(frozen=True)
class Fields:
    """Each method gives one value, or raises a `ValueError` that names its key."""

    values: Mapping[str, Any]

    def refuse(self, key: str, wanted: str) -> NoReturn:
        found = reprlib.repr(self.values.get(key))
        raise ValueError(f"mxjax cannot run a model whose {key} is {found}. It takes {wanted}.")

    def given(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.given(key) else default

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        if type(value := self._get(key, default)) is not int or value < least:
            self.refuse(key, f"a whole number of at least {least}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self._get(key, default)) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self._get(key, default)) not in (False, True):
            self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        if not isinstance(value := self._get(key, default), str) or value not in choices:
            self.refuse(key, f"one of: {', '.join(choices)}")
        return value

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self._get(key, []), list | tuple):
            self.refuse(key, "a list")
        return list(value)

    def table(self, key: str) -> Mapping[str, Any]:
        if not isinstance(value := self._get(key, {}), Mapping):
            self.refuse(key, "a JSON object")
        return value
