"""The parts of `graft search` that know nothing of scoring: its ranges, its optimizer and its report."""
