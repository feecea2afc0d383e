from collections import UserDict
from dataclasses import dataclass
from typing import NamedTuple

import torch

from utilities.nesting import filled, layout_of, leaves, mapped, named_tensors, tensors_in

ONE, TWO = torch.ones(1), torch.full((1,), 2.0)


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


@dataclass
class Record:
    logits: torch.Tensor
    hidden: list


def test_mapping_keeps_the_types_of_the_containers():
    doubled = mapped(lambda tensor: 2 * tensor, UserDict(pair=Pair(ONE, ["text", TWO])))
    assert (type(doubled), type(doubled["pair"])) == (UserDict, Pair)
    assert leaves(doubled) == [2, "text", 4]


def test_a_data_class_is_read_by_name_and_otherwise_handed_on_whole():
    record = Record(ONE, [TWO, 3])
    assert named_tensors(record) == {"logits": 1, "hidden.0": 2}
    assert filled(layout_of(record), iter([TWO, ONE])) == {"logits": 2, "hidden": (1, 3)}
    assert tensors_in([record]) == []
    assert mapped(torch.clone, [record])[0] is record
