"""The colours that plots and the report share."""

LEADER_COLOURS = ("#0077bb", "#ee7733", "#009988", "#ee3377", "#777777")
CATEGORY_COLOURS = {
    "computation": "#9cc3e4",
    "load_imbalance": "#f2b84b",
    "insufficient_parallelism": "#ee8866",
    "synchronisation": "#aa4499",
    "communication": "#5fbfa9",
    "contention": "#555555",
    "storage": "#99773d",
    "waiting_for_cores": "#bbcc33",
}
