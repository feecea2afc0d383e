"""The one table of what has moved since a release. It all stays importable from its old place."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from utilities.own_modules import PREFIX, ROOT, import_own

MOVED_MODULES = {
    "experiments.kills": "experiments.reliability.kills",
    "experiments.quantization.check_export": "experiments.deployment.check_export",
    "experiments.vit_search": "experiments.search",
    "experiments.vit_search.comparison": "experiments.search.comparison",
    "experiments.vit_search.extraction": "experiments.search.extraction",
    "experiments.vit_search.google_vit": "experiments.search.google_vit",
    "experiments.vit_search.masked": "experiments.search.masked",
    "models.backbone": "models.structure.backbone",
    "models.channel_groups": "models.structure.channel_groups",
    "models.export.record": "models.export.metadata",
    "models.fitting": "models.loading.fitting",
    "models.hubs": "models.loading.hubs",
    "models.resnet": "models.families.resnet",
    "models.user_file": "models.loading.user_file",
    "models.vit": "models.families.vit",
    "models.vit_widths": "models.structure.vit_widths",
    "models.wide_resnet": "models.families.wide_resnet",
    "models.widths": "models.structure.widths",
    "runners.checks": "runners.resolve.checks",
    "runners.dispatch": "runners.api.dispatch",
    "runners.exporting": "runners.api.exporting",
    "runners.inheritance": "runners.resolve.inheritance",
    "runners.jobs": "runners.resolve.jobs",
    "runners.journal": "runners.loop.journal",
    "runners.launcher": "main",
    "runners.monitor": "runners.loop.monitor",
    "runners.plan": "runners.report.plan",
    "runners.preprocessing": "runners.resolve.preprocessing",
    "runners.settings_page": "runners.commands.settings_page",
    "runners.setup": "runners.resolve.preparation",
    "runners.sources": "runners.resolve.sources",
    "runners.sweeps.tasks": "runners.sweeps.assignments",
    "runners.teachers": "runners.resolve.named_teacher",
    "runners.trainer": "runners.loop.trainer",
    "runners.trust": "runners.resolve.trust",
    "runners.update": "runners.loop.update",
    "strategies.quantization.errors": "strategies.quantization.noise",
    "utilities.data.features": "strategies.representation.features",
    "utilities.data.view_batches": "strategies.representation.view_batches",
    "utilities.data.views": "strategies.representation.views",
    "utilities.metrics.representation": "strategies.representation.neighbours",
    "utilities.report.document": "runners.report.document",
    "utilities.report.figures": "runners.report.figures",
    "utilities.report.groups": "runners.report.replicates",
    "utilities.report.probe_figures": "runners.report.probe_figures",
    "utilities.report.pruning_figures": "runners.report.pruning_figures",
    "utilities.report.quantization_figures": "runners.report.quantization_figures",
    "utilities.report.search_figures": "runners.report.search_figures",
    "utilities.report.sections": "runners.report.sections",
    "utilities.report.style": "runners.report.style",
    "utilities.report.tables": "runners.report.tables",
    "utilities.settings.groups": "utilities.settings.common",
    "utilities.terminal.summary": "runners.report.summary",
    "utilities.training.retraining": "strategies.pruning.retraining",
    "utilities.report": "runners.report",
}

# By the module that had them: the module that has them now, and the names, as NAME or OLD>NEW.
MOVED_NAMES: dict[str, dict[str, str]] = {
    "models.channel_groups": {
        "models.structure.channel_groups": "Group>ChannelGroup Probe>ChannelTracer"
    },
    "models.export.onnx_file": {"models.export.graphs": "WEIGHTED_OPERATORS"},
    "models.export.record": {
        "models.export.metadata": "Record>FileMetadata read_record>read_metadata"
    },
    "models.loading": {"models.loading.weights": "load_backbone load_model"},
    "models.mnist": {"models.families.simple": "InputShape Simple SimpleCNN"},
    "models.quantized.tracing": {"models.quantized.eligibility": "mark_layers"},
    "models.user_file": {"models.loading.user_code": "MODULE_NAME OUR_NAMES ROOT"},
    "runners.base": {"runners.old_forms": "Execution Origin"},
    "runners.commands.export": {"models.export.suffixes": "BY_SUFFIX"},
    "runners.commands.evaluate": {"runners.api.evaluation": "evaluate"},
    "runners.exporting": {
        "runners.api.readback": "CHECKED_BATCH_SIZES",
        "runners.api.export_timing": "TIMED_BATCH_SIZES",
    },
    "runners.jobs": {
        "runners.resolve.known_settings": "all_settings read_config refuse_unknown "
        "settings_by_group strategies_using",
        "runners.resolve.precedence": "S",
        "runners.old_forms": "resolve_settings",
    },
    "runners.inheritance": {"runners.old_forms": "inherited_values refuse_contradictions"},
    "runners.plan": {
        "runners.old_forms": "announce",
        "runners.resolve.lengths": "total_epochs total_steps",
    },
    "runners.pretrained": {
        "runners.pretrained": "run>complete",
        "runners.old_forms": "execution>pretrained_execution",
    },
    "runners.scratch": {"runners.scratch": "execution>runner_for run>complete"},
    "runners.setup": {"strategies.tasks.images": "Setup>ImageTask"},
    "runners.sources": {
        "runners.resolve.authors_files": "AUTHORS_HISTORY AUTHORS_INITIAL_MODEL AUTHORS_MODEL",
        "runners.resolve.locating": "locate",
        "runners.old_forms": "StoredSource check_data describe_source load_probed_model "
        "load_run_model load_source_model locate_source reference_to run_description "
        "refuse_other_than_float_classifier stored_description",
    },
    "runners.launcher": {"main": "launch>main"},
    "runners.sweeps.cluster": {"runners.sweeps.cluster": "ResumableTask>ResumableAssignment"},
    "runners.sweeps.tasks": {
        "runners.sweeps.assignments": "Task>Assignment Outcome>Completion "
        "plan_tasks>plan_assignments"
    },
    "strategies.base": {"strategies.base": "Source>SourceFacts"},
    "strategies.supervised": {"runners.old_forms": "objective training_batches"},
    "utilities.devices": {"utilities.allocator": "M_MMAP_MAX M_TRIM_THRESHOLD keep_freed_memory"},
    "strategies.pruning.phases": {"strategies.pruning.pattern_choice": "PATTERNS"},
    "strategies.pruning.selection": {"strategies.pruning.options": "ALLOCATIONS"},
    "strategies.representation.pretraining": {
        "strategies.representation.pretraining_settings": "PROJECTOR_WIDTH"
    },
    "utilities.data.formats.own_folder": {"utilities.data.formats.folder_names": "SPLIT_LIKE"},
    "strategies.settings": {"strategies.planning": "N_FOLDER_IMAGES>N_SAMPLES PlannedStage"},
    "utilities.data.reading": {"utilities.data.inspection": "FILES_PER_TASK"},
    "utilities.metrics.evaluation": {"runners.old_forms": "N_RECENT_PASSES forget_passes"},
    "utilities.metrics.weights": {"utilities.metrics.goals": "AIM_TOLERANCE miss"},
    "utilities.report.groups": {"runners.report.replicates": "Group>Replicates Record>FinishedRun"},
    "utilities.store.weights": {"utilities.store.weight_sets": "WRAPPER_PREFIX"},
}

# What settings classes had, and strategies have now. The methods take the settings first.
MOVED_HOOKS = {
    "methods": ("first_stage", "for_history", "phase_plan", "plan", "source_epoch"),
    "class attributes": (
        *("adapted", "changed_options", "check_source", "default_arch", "default_strength"),
        *("defaults", "e_foldings", "inherited", "inherited_if_none", "knob", "makes_backbone"),
        *("pattern_defaults", "scaled_to_training", "source_needs", "source_only"),
        *("starts_untrained", "takes_any_backbone"),
    ),
}
# By the settings class that had them: the class that has them now.
HOOK_OWNERS = {
    "BIMPSettings": "strategies.pruning.bimp:BIMP",
    "CSSettings": "strategies.pruning.cs:CS",
    "DSTSettings": "strategies.pruning.dst:DST",
    "DecayingSettings": "strategies.pruning.decaying:DecayingTraining",
    "GSMSettings": "strategies.pruning.gsm:GSM",
    "GradualSettings": "strategies.pruning.reweighted:GradualTraining",
    "IMPSettings": "strategies.pruning.imp:IMP",
    "LCSettings": "strategies.pruning.lc:LC",
    "ModelSettings": "strategies.planning:Planning",
    "OFBSettings": "strategies.vit_search.ofb:OFB",
    "OwnOptimizerSettings": "strategies.planning:WithOwnOptimizers",
    "PTQSettings": "strategies.quantization.ptq:PTQ",
    "PenaltySettings": "strategies.pruning.reweighted:PenalisedTraining",
    "PhaseSettings": "strategies.pruning.phases:InPhases",
    "PretrainingSettings": "strategies.representation.pretraining:Pretraining",
    "ProbeSettings": "strategies.representation.probe:LinearProbe",
    "STRSettings": "strategies.pruning.str:STR",
}

# A function from an old place also takes these keywords by their old names.
RENAMED_KEYWORDS = {"data": "task", "setup": "task", "task": "assignment", "tasks": "assignments"}
# And so do these, which have not moved.
WITH_RENAMED_KEYWORDS = {
    "runners.sweeps.cluster": "perform_on_cluster",
    "runners.sweeps.workers": "perform_in_parallel",
    "strategies.base": "Context.__init__",
}


def _moved(old_module: str, name: str) -> Any:
    """The `__getattr__` of an old module."""
    places = {
        old: (module, new or old)
        for module, names in MOVED_NAMES.get(old_module, {}).items()
        for old, _, new in (entry.partition(">") for entry in names.split())
    }
    if old_module in MOVED_MODULES:
        module = MOVED_MODULES[old_module]
        places = {n: (module, n) for n in vars(import_own(module)) if n[0] != "_"} | places
        if name == "__all__":
            return list(places)
    if name not in places:
        raise AttributeError(f"module {old_module!r} has no attribute {name!r}")
    value = getattr(import_own(places[name][0]), places[name][1])
    return _with_old_keywords(value) if inspect.isfunction(value) else value


@functools.cache
def _with_old_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    own = inspect.signature(function).parameters
    renamed = {old: new for old, new in RENAMED_KEYWORDS.items() if new in own and old not in own}

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **{renamed.get(k, k): value for k, value in options.items()})

    return call if renamed else function


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.removeprefix(PREFIX)
        if name not in MOVED_MODULES:
            super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_moved, name)
        if path := WITH_RENAMED_KEYWORDS.get(name):
            *classes, function = path.split(".")
            owner = functools.reduce(getattr, classes, module)
            setattr(owner, function, _with_old_keywords(getattr(owner, function)))


class _Finder:
    @staticmethod
    def find_spec(
        full_name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        name = full_name.removeprefix(PREFIX)
        if not any(name in table for table in (MOVED_MODULES, MOVED_NAMES, WITH_RENAMED_KEYWORDS)):
            return None
        # A user's own `models` package may have a module of the same name.
        top = getattr(sys.modules.get(full_name.partition(".")[0]), "__file__", None)
        if not (top and full_name == PREFIX + name and Path(top).resolve().is_relative_to(ROOT)):
            return None
        file = ROOT.joinpath(*MOVED_MODULES.get(name, name).split("."))
        file = file / "__init__.py" if file.is_dir() else file.with_suffix(".py")
        return spec_from_file_location(full_name, file, loader=_Loader(full_name, str(file)))


sys.meta_path.insert(0, _Finder)
