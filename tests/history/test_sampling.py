"""A history too long to tokenize whole is sized from samples, which must not overstate it."""

import json
import random
import sysconfig
from base64 import b64encode
from pathlib import Path

import pytest

from proxy.history.sampling import AlikeTexts
from proxy.history.tokens import count_text, measure_item
from tests.recall.asking import history_from, result

CODE = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py")))


def code(dice, size):
    return CODE[(start := dice.randrange(len(CODE) - size)) : start + size]


def mixed(dice, size):
    return dice.choice(
        [code(dice, size), b64encode(dice.randbytes(size // 2)).decode(), "漢字です。" * (size // 15)]
    )


@pytest.mark.parametrize("sizes", [(1500, 2500), (100, 30_000)], ids=["even", "uneven"])
@pytest.mark.parametrize("text", [code, mixed])
def test_the_total_is_a_little_low_and_the_newest_items_are_exact(text, sizes):
    dice = random.Random(1)
    items = [result(text(dice, dice.randint(*sizes))) for _ in range(5_000_000 // sum(sizes))]
    history = history_from(json.dumps({"input": items}).encode())
    history.sample_sizes(0)
    sampled = [history.size(index).tokens for index in range(len(items))]
    exact = [measure_item(item).tokens for item in items]
    assert 0.8 <= sum(sampled) / sum(exact) <= 1
    assert sampled[-5:] == exact[-5:] and sampled != exact


@pytest.mark.parametrize("text", [code, mixed])
def test_many_pointers_are_sized_closely_and_not_too_low(text):
    dice, count = random.Random(1), AlikeTexts().count
    pointers = [f'[#{n} set aside: {dice.randrange(900)} tokens. "{text(dice, 40)}"]' for n in range(3000)]
    sized, exact = [*map(count, pointers)], [*map(count_text, pointers)]
    assert sized[:200] == exact[:200] and sized != exact
    assert 0.99 <= sum(sized) / sum(exact) <= 1.05
