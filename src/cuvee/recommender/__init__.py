"""The public API: external ids in, external ids out."""
