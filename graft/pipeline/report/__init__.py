"""The report of a recipe or a training run: the verdict, and `report.html`, which needs no network and no script."""

from graft.pipeline.report.card_scores import add_scores_to_cards
from graft.pipeline.report.jobs import report, with_train_report, write_report
from graft.pipeline.report.stored import save_outline
from graft.pipeline.report.summary import verdict

__all__ = ["add_scores_to_cards", "report", "save_outline", "verdict", "with_train_report", "write_report"]
