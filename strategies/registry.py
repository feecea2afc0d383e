"""The tables of strategies and criteria. They drive the flags, the help, the docs and the tests."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from utilities.own_modules import DeferredTable, resolve

if TYPE_CHECKING:
    from strategies.base import Strategy
    from strategies.settings import RunSettings

_TABLE = (
    "strategies.dense:Dense",
    "strategies.pruning.imp:IMP",
    "strategies.pruning.imp:BIMP",
    "strategies.pruning.rivals.masked:GMP",
    "strategies.pruning.rivals.masked:DPF",
    "strategies.pruning.rivals.masked:DNW",
    "strategies.pruning.rivals.decayed:GSM",
    "strategies.pruning.rivals.decayed:LC",
    "strategies.pruning.rivals.learned:STR",
    "strategies.pruning.rivals.learned:CS",
    "strategies.pruning.rivals.learned:DST",
    "strategies.pruning.rivals.rewiring:RigL",
    "strategies.pruning.rivals.rewiring:SET",
    "strategies.pruning.rivals.at_init:PruneAtInit",
    "strategies.pruning.one_shot.strategy:OneShot",
    "strategies.quantization.ptq:PTQ",
    "strategies.vit_search.ofb:OFB",
    "strategies.representation.pretraining:SimSiam",
    "strategies.representation.pretraining:SimCLR",
    "strategies.representation.probe:LinearProbe",
)
STRATEGIES: DeferredTable[type[Strategy[Any]]] = DeferredTable(
    {place.partition(":")[2]: place for place in _TABLE}
)
# The criteria that are functions, as `strategies/pruning/criteria.py` describes them.
SCORERS: DeferredTable[Callable[..., Any]] = DeferredTable(
    {
        "taylor": "strategies.pruning.criteria:taylor",
        "fisher": "strategies.pruning.criteria:fisher",
        "synflow": "strategies.pruning.criteria:synflow",
    }
)
# The hash of the code of each thing that a plugin has added, by setting and name.
PLUGIN_CODE: dict[tuple[str, str], str] = {}

# Settings in modules that need no torch, so that the flags can be read at once. Any other
# strategy is imported for its settings.
_LIGHT_SETTINGS = {
    "Dense": "strategies.settings:ScratchSettings",
    "IMP": "strategies.pruning.options:TicketSettings",
    "BIMP": "strategies.pruning.options:BIMPSettings",
    "GMP": "strategies.pruning.rivals.settings:GMPSettings",
    "DPF": "strategies.pruning.rivals.settings:GradualSettings",
    "DNW": "strategies.pruning.options:AimedSettings",
    "GSM": "strategies.pruning.rivals.settings:DecayingSettings",
    "LC": "strategies.pruning.rivals.settings:LCSettings",
    "STR": "strategies.pruning.rivals.settings:STRSettings",
    "CS": "strategies.pruning.rivals.settings:CSSettings",
    "DST": "strategies.pruning.rivals.settings:PenaltySettings",
    "RigL": "strategies.pruning.rivals.settings:RewiringSettings",
    "SET": "strategies.pruning.rivals.settings:RewiringSettings",
    "PruneAtInit": "strategies.pruning.rivals.settings:AtInitSettings",
    "OneShot": "strategies.pruning.options:OneShotSettings",
    "PTQ": "strategies.quantization.settings:PTQSettings",
    "OFB": "strategies.vit_search.settings:OFBSettings",
    "SimSiam": "strategies.representation.settings:SimSiamSettings",
    "SimCLR": "strategies.representation.settings:SimCLRSettings",
    "LinearProbe": "strategies.representation.settings:ProbeSettings",
}


def settings_class(name: str) -> type[RunSettings]:
    """Return `STRATEGIES[name].settings_class`, without importing a built-in strategy."""
    if name in _LIGHT_SETTINGS and STRATEGIES.data[name] in _TABLE:
        return _imported(_LIGHT_SETTINGS[name])
    return STRATEGIES[name].settings_class


_imported = functools.cache(resolve)  # reading the flags asks thousands of times
