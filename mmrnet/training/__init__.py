"""Fitting a model: the trainer, batches, augmentation, folds and the cache."""
