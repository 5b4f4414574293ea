"""Rating prediction: the ensemble of base models, its meta-features and its training."""
