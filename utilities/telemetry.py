"""Nothing goes to a network unasked, so the libraries' own reporting is turned off.

Each library reads its variable once, when it is imported. A value that the user has set stays.
"""

import os

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "NNCF_CI": "1",
}


def turn_off_telemetry() -> None:
    for name, value in SWITCHES.items():
        os.environ.setdefault(name, value)
