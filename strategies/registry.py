"""The table of strategies. It drives the flags, the help, the docs and the contract test."""

from pkgutil import resolve_name
from typing import Any

from strategies.base import Strategy

_TABLE = (
    "strategies.dense:Dense",
    "strategies.pruning.imp:IMP",
    "strategies.pruning.bimp:BIMP",
    "strategies.pruning.gmp:GMP",
    "strategies.pruning.dpf:DPF",
    "strategies.pruning.dnw:DNW",
    "strategies.pruning.gsm:GSM",
    "strategies.pruning.lc:LC",
    "strategies.pruning.str:STR",
    "strategies.pruning.cs:CS",
    "strategies.pruning.dst:DST",
    "strategies.quantization.ptq:PTQ",
    "strategies.vit_search.ofb:OFB",
    "strategies.representation.simsiam:SimSiam",
    "strategies.representation.simclr:SimCLR",
    "strategies.representation.probe:LinearProbe",
)
STRATEGIES: dict[str, type[Strategy[Any]]] = {
    strategy.__name__: strategy for strategy in map(resolve_name, _TABLE)
}
