"""The difference that an approver reads."""

import json
import random

from toolbus.console.difference import Difference


def test_the_marked_lines_give_back_both_inputs_whole():
    chance = random.Random(1)
    for length in (0, 1, 2, 5, 5, 20, 20, 400):
        values = [{"same": "<b>", "list": chance.choices(range(3), k=chance.randint(0, 2 * length))} for _ in "12"]
        lines = Difference(*(json.dumps(each).encode() for each in values)).lines
        for value, other in zip(values, ("ins", "del"), strict=True):
            assert json.loads("".join(line.html.striptags() for line in lines if line.change != other)) == value
        assert [line.change for line in lines if "same" in line.html] == ["span"]
