"""The table of strategies. It drives the flags, the help, the docs and the contract test."""

from typing import Any

from strategies.base import Strategy
from strategies.dense import Dense
from strategies.pruning.imp import IMP

STRATEGIES: dict[str, type[Strategy[Any]]] = {
    "Dense": Dense,
    "IMP": IMP,
}
