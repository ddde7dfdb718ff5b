"""Decides what a subscription takes, where each table goes, and what stands in the way. It changes nothing."""
