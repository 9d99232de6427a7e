"""The defaults of a batch and a node, apart from the code so that `--help` loads nothing heavy."""

AE_TITLE = "MMRNET"
HOST = "127.0.0.1"
PORT = 11112
HOLD_HOURS = 1.0
MAX_WAIT_HOURS = 2.0
MIN_FREE_GB = 5.0
KEEP_HOURS = 24.0
QUIET_S = 30.0
SETTLE_S = 3.0
TIME_LIMIT_S = 600.0
