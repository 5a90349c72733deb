"""Container images by id and tag: pulled, loaded, committed or built from a Dockerfile."""
