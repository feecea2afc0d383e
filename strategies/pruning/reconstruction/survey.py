"""What calibration inputs show of a model before any of it is pruned."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from models.structure.channel_flow import INPUTS
from models.structure.channel_groups import ChannelGroup, Member
from strategies.pruning.pattern_settings import REFITTING_METHODS
from strategies.pruning.reconstruction.columns import Ranking, Reader, rank_channels
from strategies.pruning.reconstruction.damage import Damage
from strategies.pruning.reconstruction.ladders import Ladder, measure_ladder
from strategies.pruning.reconstruction.layerwise import Layerwise
from strategies.pruning.reconstruction.matrices import as_matrices
from strategies.pruning.reconstruction.solvers import Problem
from utilities.calls import Inputs
from utilities.metrics.layers import layer_name


class Survey:
    def __init__(
        self,
        layerwise: Layerwise,
        method: str,
        fitted: Collection[str],
        small_batches: Callable[[], Sequence[Inputs]],
    ) -> None:
        """`layerwise` has the weights to look at, and the method will get those in `fitted`."""
        self.layerwise, self.method, self._small_batches = layerwise, method, small_batches
        self.refitted = fitted if method in REFITTING_METHODS else ()

    @cached_property
    def damage(self) -> Damage:
        return Damage(self.layerwise.dense, self._small_batches())

    def ladders(self, masks: Mapping[str, Tensor], block: int = 1) -> dict[str, Ladder]:
        weights, refits = self.layerwise.dense_weights, bool(self.refitted)
        return {
            key: measure_ladder(
                key, problem, as_matrices(weights[key], masks[key]), self.damage, refits, block
            )
            for key, problem in self.layerwise.dense_problems()
        }

    def rankings(
        self, groups: Sequence[ChannelGroup], magnitudes: Sequence[Tensor], with_damage: bool
    ) -> list[Ranking]:
        problems, damage = dict(self.layerwise.dense_problems()), None
        keys = {layer_name(self.layerwise.dense_weights[key].name): key for key in problems}
        if with_damage:
            damage = self.damage
        rankings = []
        for group, scores in zip(groups, magnitudes, strict=True):
            reading = [m for m in group.members if m.side == INPUTS and m.layer in keys]
            readers = [
                reader
                for member in reading
                for reader in self._readers(
                    keys[member.layer], problems[keys[member.layer]], member
                )
            ]
            rankings.append(rank_channels(readers, scores, self.method, damage))
        return rankings

    def _readers(self, key: str, problem: Problem, member: Member) -> list[Reader]:
        """One for each group of the layer. Its columns are all inputs for each kernel place."""
        n_groups, _, n_columns = problem.dense.shape
        n_inputs = self.layerwise.dense_weights[key].n_inputs
        channels = torch.full((n_groups * n_inputs,), -1)
        channels[member.positions] = member.channels
        return [
            Reader(key, problem, number, part.repeat(n_columns // n_inputs), key in self.refitted)
            for number, part in enumerate(channels.view(n_groups, n_inputs))
        ]
