"""What a batch and a node share: finding, holding and scoring studies."""
