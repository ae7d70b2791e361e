"""A recipe's report: the verdict, and `report.html`, one page that needs no network and no script."""

from graft.pipeline.report.page import write_report
from graft.pipeline.report.summary import verdict

__all__ = ["verdict", "write_report"]
