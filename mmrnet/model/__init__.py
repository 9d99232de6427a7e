"""What a model is: its recipe, networks, fusion, decision, domain gate and folder."""
