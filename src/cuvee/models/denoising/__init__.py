"""A denoising autoencoder for ratings."""
