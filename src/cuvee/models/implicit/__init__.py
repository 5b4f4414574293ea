"""Implicit-feedback models, which rank items from interactions and predict no ratings."""
