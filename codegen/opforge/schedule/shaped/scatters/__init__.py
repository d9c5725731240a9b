"""Schedules for the accumulations whose cells only the data can tell."""
