"""Recipes as TOML, and the presets that size themselves from the data."""
