"""Factor models for rating prediction, trained by SGD, ALS or full-batch optimizers."""
