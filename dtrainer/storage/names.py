"""The names in a run folder that several parts of dtrainer must agree on. Stored runs have them, so none may change.

The recipes use only the public API, so `recipes/hf/` spells out the few that it needs.
"""

CHECKPOINTS = "checkpoints"
METRICS, REMOVED_METRICS, CSV = "metrics.jsonl", "metrics.removed.jsonl", "metrics.csv"
LAUNCHES, RUN_ID, CONFIG = "launches.jsonl", ".run_id", "config.yaml"
PREDICTIONS, TENSORBOARD, PRETRAINED = "predictions.jsonl", "tensorboard", "pretrained"
CHECKSUM_FILE = ".dtrainer-sha256"
"""A recipe writes this last into a folder such as `pretrained`, whose files must not mix with an earlier launch's."""
EARLIER = "earlier"
"""Has a numbered subfolder for each run that resume="restart" has set aside."""
