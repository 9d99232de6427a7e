"""CT models of the tumour: finding it, and reading its images and features in each phase."""
