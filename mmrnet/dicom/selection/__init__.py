"""Decide which series of a study is read, and whether it is complete.

A new rule for choosing a series goes in `rules`, and a new sign that slices are missing goes in
`completeness`. `choice` applies both. The other modules gather the evidence that they use.
"""
