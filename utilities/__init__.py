"""Parts that know nothing of a particular method or architecture."""

from utilities.environment import turn_off_telemetry

turn_off_telemetry()  # every entrance imports this package before any of those libraries
