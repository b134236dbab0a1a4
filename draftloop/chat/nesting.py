"""How deep a user's JSON may be. Whatever walks it later can then recurse safely."""

from typing import Any

NESTING = 100


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return False
    return True
