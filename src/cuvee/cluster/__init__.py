"""Distributed training and batch recommendation on a Dask cluster.

The imports are lazy, so that the command line starts quickly.
"""

lazy from cuvee.cluster.recommend import recommend_partitioned as recommend_partitioned
lazy from cuvee.cluster.training import fit_partitioned as fit_partitioned
