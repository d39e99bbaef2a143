"""Products of two-digit numbers, each among three wrong answers that lie near it."""

import random
from typing import Any

import datasets


def items(**_: Any) -> dict[str, Any]:
    draws, rows = random.Random(0), []
    for _item in range(1000):
        a, b, label = draws.randint(12, 99), draws.randint(12, 99), draws.randrange(4)
        choices = [str(a * b + 10 * (i - label)) for i in range(4)]
        rows.append({"a": a, "b": b, "choices": choices, "label": label})
    return {"test": datasets.Dataset.from_list(rows)}
