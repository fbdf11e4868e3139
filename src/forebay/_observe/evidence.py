"""Figures that several diagnoses share."""

IDLE_TRANSACTION = 1.0
