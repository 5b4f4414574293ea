"""Blenders: models that learn from a table of other models' predictions."""

from cuvee.blend.base import Blender, BlendScore, FittedBlender, Inputs
from cuvee.blend.binned import Binned
from cuvee.blend.network import NeuralNet
from cuvee.blend.products import FeatureWeighted, Polynomial
from cuvee.blend.ridge import Ridge
from cuvee.blend.selection import train_with_ridge_fallback
from cuvee.blend.stack import Stack, paper_ensemble
from cuvee.blend.subsets import KernelRidge, Neighbours
from cuvee.blend.trees import Trees
from cuvee.blend.validation import Bagged, CrossValidated, validate_blender

__all__ = [
    "Bagged",
    "Binned",
    "BlendScore",
    "Blender",
    "CrossValidated",
    "FeatureWeighted",
    "FittedBlender",
    "Inputs",
    "KernelRidge",
    "Neighbours",
    "NeuralNet",
    "Polynomial",
    "Ridge",
    "Stack",
    "Trees",
    "paper_ensemble",
    "train_with_ridge_fallback",
    "validate_blender",
]
