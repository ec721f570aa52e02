"""The fuzz targets, without atheris."""

import random

import pytest

from fuzz.targets import TARGETS

each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@each_target
def test_every_seed_is_understood(target):
    assert [seed for seed in target.seeds if not target.run(seed)] == []


@each_target
def test_damaged_input_is_understood_or_refused(target):
    chance = random.Random(0)
    outcomes = set()
    for _ in range(150):
        data = bytearray(chance.choice(target.seeds))
        at = chance.randrange(len(data))
        data[at : at + chance.randrange(4)] = chance.choice([b"", b"9", b"[", chance.randbytes(2)])
        outcomes.add(target.run(bytes(data)))
    assert outcomes == {True, False}
