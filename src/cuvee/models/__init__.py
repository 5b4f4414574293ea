"""The models. A new one is one file, and one line here."""

from cuvee.models.base import Chain as Chain
from cuvee.models.base import Model as Model
from cuvee.models.bayesian.model import BayesianMF as BayesianMF
from cuvee.models.boltzmann.model import RBM as RBM
from cuvee.models.effects.model import GlobalEffects as GlobalEffects
from cuvee.models.epochs import Stopping as Stopping
from cuvee.models.factorization.afm import AFM as AFM
from cuvee.models.factorization.als import ALS as ALS
from cuvee.models.factorization.auf import AUF as AUF
from cuvee.models.factorization.batch import Baseline as Baseline
from cuvee.models.factorization.batch import BatchMF as BatchMF
from cuvee.models.factorization.svd import SVD as SVD
from cuvee.models.factorization.svde import SVDe as SVDe
from cuvee.models.factorization.svde import Term as Term
from cuvee.models.factorization.svdpp import SVDpp as SVDpp
from cuvee.models.implicit.als import ImplicitALS as ImplicitALS
from cuvee.models.implicit.cooccurrence import EventKNN as EventKNN
from cuvee.models.implicit.ease import EASE as EASE
from cuvee.models.implicit.popularity import Popularity as Popularity
from cuvee.models.implicit.popularity import Repeats as Repeats
from cuvee.models.implicit.sampled_svd import SampledSVD as SampledSVD
from cuvee.models.neighbours.factored_knn import FactoredUserKNN as FactoredUserKNN
from cuvee.models.neighbours.item_ridge import ItemRidge as ItemRidge
from cuvee.models.neighbours.knn import ItemKNN as ItemKNN
from cuvee.models.neighbours.knn import UserKNN as UserKNN
