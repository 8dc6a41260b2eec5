"""The colours that plots and the report share."""

from simspt.analysis.explain.lost_cycles import CATEGORIES

LEADER_COLOURS = ("#0077bb", "#ee7733", "#009988", "#ee3377", "#777777")
CATEGORY_COLOURS = dict(
    zip(CATEGORIES, ("#9cc3e4", "#f2b84b", "#ee8866", "#aa4499", "#5fbfa9", "#555555"), strict=True)
)
