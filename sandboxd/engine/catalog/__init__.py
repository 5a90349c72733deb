"""Templates: their recipes, their builds and the cache of built images."""
