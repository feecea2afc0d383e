"""The table of strategies. It drives the flags, the help, the docs and the contract test."""

from typing import Any

from strategies.base import Strategy
from strategies.dense import Dense
from strategies.pruning.bimp import BIMP
from strategies.pruning.cs import CS
from strategies.pruning.dnw import DNW
from strategies.pruning.dpf import DPF
from strategies.pruning.dst import DST
from strategies.pruning.gmp import GMP
from strategies.pruning.gsm import GSM
from strategies.pruning.imp import IMP
from strategies.pruning.lc import LC
from strategies.pruning.str import STR
from strategies.quantization.ptq import PTQ
from strategies.representation.probe import LinearProbe
from strategies.representation.simclr import SimCLR
from strategies.representation.simsiam import SimSiam
from strategies.vit_search.ofb import OFB

STRATEGIES: dict[str, type[Strategy[Any]]] = {
    "Dense": Dense,
    "IMP": IMP,
    "BIMP": BIMP,
    "GMP": GMP,
    "DPF": DPF,
    "DNW": DNW,
    "GSM": GSM,
    "LC": LC,
    "STR": STR,
    "CS": CS,
    "DST": DST,
    "PTQ": PTQ,
    "OFB": OFB,
    "SimSiam": SimSiam,
    "SimCLR": SimCLR,
    "LinearProbe": LinearProbe,
}
