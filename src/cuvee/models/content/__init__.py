"""Content-based models: they score items from their attributes, also without any event."""
