"""Predict a tumour's molecular status from routine CT or H&E slides. For research use."""

from typing import TYPE_CHECKING

from mmrnet.lazy import lazy_exports

if TYPE_CHECKING:
    from mmrnet.ct.conversion import convert
    from mmrnet.ct.inspection import inspect
    from mmrnet.errors import MmrnetError
    from mmrnet.model.recipe import load_recipe
    from mmrnet.model.result import Result
    from mmrnet.pacs.batching import batch
    from mmrnet.pacs.ledger.backups import backup
    from mmrnet.pacs.node import serve
    from mmrnet.pacs.operations.health import check
    from mmrnet.pacs.operations.status import status
    from mmrnet.pacs.retraction import retract
    from mmrnet.review.server import serve_review
    from mmrnet.workflows.cohort_building import build_cohort
    from mmrnet.workflows.comparison import compare_runs
    from mmrnet.workflows.demo import demo
    from mmrnet.workflows.doctor import doctor
    from mmrnet.workflows.evaluation import evaluate
    from mmrnet.workflows.monitoring import monitor
    from mmrnet.workflows.multimodal import fuse
    from mmrnet.workflows.multimodal_model import load_fused
    from mmrnet.workflows.prediction import Model, load_model
    from mmrnet.workflows.radiomics_table import radiomics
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
    "compare_runs",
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
    "radiomics",
    "retract",
    "serve",
    "serve_review",
    "status",
    "train",
    "write_report",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "workflows.multimodal_model": ["load_fused"],
        "workflows.multimodal": ["fuse"],
        "workflows.prediction": ["Model", "load_model"],
        "model.recipe": ["load_recipe"],
        "model.result": ["Result"],
        "errors": ["MmrnetError"],
        "pacs.ledger.backups": ["backup"],
        "pacs.batching": ["batch"],
        "pacs.operations.health": ["check"],
        "workflows.monitoring": ["monitor"],
        "pacs.node": ["serve"],
        "pacs.operations.status": ["status"],
        "pacs.retraction": ["retract"],
        "review.server": ["serve_review"],
        "workflows.doctor": ["doctor"],
        "workflows.cohort_building": ["build_cohort"],
        "ct.conversion": ["convert"],
        "ct.inspection": ["inspect"],
        "workflows.comparison": ["compare_runs"],
        "workflows.demo": ["demo"],
        "workflows.evaluation": ["evaluate"],
        "workflows.radiomics_table": ["radiomics"],
        "workflows.recalibration": ["calibrate"],
        "workflows.reporting": ["write_report"],
        "workflows.training": ["train"],
    },
)
