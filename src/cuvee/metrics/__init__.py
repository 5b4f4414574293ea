"""Rating and ranking metrics."""
