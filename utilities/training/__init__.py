"""Schedules, optimizers and objectives."""
