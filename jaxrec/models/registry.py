"""A mapping from names to model classes, which imports each class on first use."""

import pkgutil
from collections import UserDict
from typing import Any

from jaxrec.models.base import Model


class Registry(UserDict[str, Any]):
    """Model classes by name. An entry may be set to a class, or to its import path "package.module:Class".

    A program that uses one model thus imports no other model's dependencies, such as Flax.
    """

    def __getitem__(self, name: Any) -> type[Model]:
        entry = self.data[name]
        return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry

    def values(self) -> list[type[Model]]:  # type: ignore[override]
        """Imports all classes. Unlike the inherited view, the result is reversible."""
        return [self[name] for name in self]
