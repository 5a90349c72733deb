"""Read Dockerfiles and .dockerignore files. Nothing here runs a step; engine/images/ does."""
