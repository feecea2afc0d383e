"""Switching off the libraries' telemetry."""

import os

# Each library reads its variable once, when it is imported.
TELEMETRY_SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "NNCF_CI": "1",
}


def turn_off_telemetry() -> None:
    """Keep the libraries from reporting to a network. A value that the user has set stays."""
    for name, value in TELEMETRY_SWITCHES.items():
        os.environ.setdefault(name, value)
