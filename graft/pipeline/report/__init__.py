"""`report.html`: one page that needs no network and no script."""

from graft.pipeline.report.page import write_report

__all__ = ["write_report"]
