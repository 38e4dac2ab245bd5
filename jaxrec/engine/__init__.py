"""`fit` and the training loop: epochs, validation, early stopping, checkpoints and warm starts."""
