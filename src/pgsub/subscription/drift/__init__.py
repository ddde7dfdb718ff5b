"""Finds the schema changes on the source that can make rows differ, since the stream hides many of them."""

from pgsub.subscription.drift.comparison import Drift, compare, replace_slot, start_again, unsubscribed

__all__ = ["Drift", "compare", "replace_slot", "start_again", "unsubscribed"]
