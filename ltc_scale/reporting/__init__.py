"""What a run shows of itself: metrics and their sinks, and the report page."""
