"""Templates on disk: their recipes, their root files, and the images built from them."""
