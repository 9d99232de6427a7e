"""Makes cohorts from tables: it finds the patients, matches their images, and splits them."""
