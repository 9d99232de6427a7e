"""H&E slides as a second modality of mmrnet. It registers itself through entry points."""
