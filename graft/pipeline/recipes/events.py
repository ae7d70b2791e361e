from graft.pipeline.events import StageBegins, each_warning_once  # noqa: F401  TRANSITIONAL
