"""The tables of strategies and criteria. They drive the flags, the help, the docs and the tests."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from utilities.deferred import DeferredTable
from utilities.own_modules import resolve

if TYPE_CHECKING:
    from strategies.base import Strategy
    from strategies.settings import RunSettings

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
    "strategies.pruning.one_shot:OneShot",
    "strategies.quantization.ptq:PTQ",
    "strategies.vit_search.ofb:OFB",
    "strategies.representation.pretraining:SimSiam",
    "strategies.representation.pretraining:SimCLR",
    "strategies.representation.probe:LinearProbe",
)
STRATEGIES: DeferredTable[type[Strategy[Any]]] = DeferredTable(
    {place.partition(":")[2]: place for place in _TABLE}
)
# The criteria that are functions, as `strategies/pruning/scoring.py` describes them.
SCORERS: DeferredTable[Callable[..., Any]] = DeferredTable(
    {
        "taylor": "strategies.pruning.criteria:taylor",
        "fisher": "strategies.pruning.criteria:fisher",
        "synflow": "strategies.pruning.synflow:synflow",
    }
)
# For what plugins have added, by setting and name: a hash of its code.
PLUGIN_CODE: dict[tuple[str, str], str] = {}

# Settings in modules that need no torch, so that the flags can be read at once. Any other
# strategy is imported for its settings.
_LIGHT_SETTINGS = {
    "Dense": "strategies.settings:ScratchSettings",
    "IMP": "strategies.pruning.imp_settings:IMPSettings",
    "BIMP": "strategies.pruning.imp_settings:BIMPSettings",
    "GMP": "strategies.pruning.rival_settings:GMPSettings",
    "DPF": "strategies.pruning.gradual:GradualSettings",
    "DNW": "strategies.pruning.options:AimedSettings",
    "GSM": "strategies.pruning.rival_settings:GSMSettings",
    "LC": "strategies.pruning.rival_settings:LCSettings",
    "STR": "strategies.pruning.rival_settings:STRSettings",
    "CS": "strategies.pruning.rival_settings:CSSettings",
    "DST": "strategies.pruning.rival_settings:DSTSettings",
    "OneShot": "strategies.pruning.one_shot_settings:OneShotSettings",
    "PTQ": "strategies.quantization.settings:PTQSettings",
    "OFB": "strategies.vit_search.settings:OFBSettings",
    "SimSiam": "strategies.representation.settings:SimSiamSettings",
    "SimCLR": "strategies.representation.settings:SimCLRSettings",
    "LinearProbe": "strategies.representation.settings:ProbeSettings",
}


def settings_class(name: str) -> type[RunSettings]:
    """`STRATEGIES[name].settings_class`, without importing a built-in strategy."""
    if name in _LIGHT_SETTINGS and STRATEGIES.entries[name] in _TABLE:
        return _imported(_LIGHT_SETTINGS[name])
    return STRATEGIES[name].settings_class


_imported = functools.cache(resolve)  # reading the flags asks thousands of times
