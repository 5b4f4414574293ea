"""A recommender system that blends many unlike models.

The imports are lazy, so that the command line starts quickly.
"""

lazy import cuvee.blend as blend
lazy import cuvee.cluster as cluster
lazy import cuvee.models as models
lazy import cuvee.ranking as ranking
lazy from cuvee.backtesting import backtest
lazy from cuvee.cross_validation import cross_validate
lazy from cuvee.data.ratings import Ratings
lazy from cuvee.ensemble.recipe import Recipe
lazy from cuvee.errors import CuveeError
lazy from cuvee.ranking.rules import BusinessRules
lazy from cuvee.recommender.fit import fit
lazy from cuvee.recommender.model import Recommender, load
lazy from cuvee.recommender.remote import on_cluster
lazy from cuvee.table_blend import blend_table
lazy from cuvee.tables import read
lazy from cuvee.tuning import tune

__version__ = "0.2.0"

__all__ = [
    "BusinessRules",
    "CuveeError",
    "Ratings",
    "Recipe",
    "Recommender",
    "backtest",
    "blend",
    "blend_table",
    "cluster",
    "cross_validate",
    "fit",
    "load",
    "models",
    "on_cluster",
    "ranking",
    "read",
    "tune",
]
