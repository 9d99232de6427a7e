"""Predict a tumour's molecular status from routine CT or H&E slides. For research use."""

from typing import TYPE_CHECKING

from mmrnet.lazy import lazy_exports

if TYPE_CHECKING:
    from mmrnet.core.fused import load_fused
    from mmrnet.core.model import Model, load_model
    from mmrnet.core.recipe import load_recipe
    from mmrnet.core.result import Result
    from mmrnet.errors import MmrnetError
    from mmrnet.pacs.backups import backup
    from mmrnet.pacs.batching import batch
    from mmrnet.pacs.health import check
    from mmrnet.pacs.monitoring import monitor
    from mmrnet.pacs.node import serve
    from mmrnet.pacs.overview import status
    from mmrnet.pacs.retraction import retract
    from mmrnet.workflows.checkup import doctor
    from mmrnet.workflows.cohort_building import build_cohort
    from mmrnet.workflows.conversion import convert
    from mmrnet.workflows.demonstration import demo
    from mmrnet.workflows.evaluation import evaluate
    from mmrnet.workflows.fusing import fuse
    from mmrnet.workflows.inspection import inspect
    from mmrnet.workflows.recalibration import calibrate
    from mmrnet.workflows.reporting import write_report
    from mmrnet.workflows.training import train

__all__ = [
    "MmrnetError",
    "Model",
    "Result",
    "backup",
    "batch",
    "build_cohort",
    "calibrate",
    "check",
    "convert",
    "demo",
    "doctor",
    "evaluate",
    "fuse",
    "inspect",
    "load_fused",
    "load_model",
    "load_recipe",
    "monitor",
    "retract",
    "serve",
    "status",
    "train",
    "write_report",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "core.fused": ["load_fused"],
        "workflows.fusing": ["fuse"],
        "core.model": ["Model", "load_model"],
        "core.recipe": ["load_recipe"],
        "core.result": ["Result"],
        "errors": ["MmrnetError"],
        "pacs.backups": ["backup"],
        "pacs.batching": ["batch"],
        "pacs.health": ["check"],
        "pacs.monitoring": ["monitor"],
        "pacs.node": ["serve"],
        "pacs.overview": ["status"],
        "pacs.retraction": ["retract"],
        "workflows.checkup": ["doctor"],
        "workflows.cohort_building": ["build_cohort"],
        "workflows.conversion": ["convert"],
        "workflows.inspection": ["inspect"],
        "workflows.demonstration": ["demo"],
        "workflows.evaluation": ["evaluate"],
        "workflows.recalibration": ["calibrate"],
        "workflows.reporting": ["write_report"],
        "workflows.training": ["train"],
    },
)
