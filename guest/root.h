/* A sandbox's root, whichever way it was mounted. */
#pragma once
#include <stddef.h>

/* sandboxd/templates/layers has this too. */
#define MOST_LAYERS 12

/* overlayfs's options for the layers at /lower/0 and up, under /scratch/upper. Makes the folders that they name. */
const char *root_options(unsigned layers, const char *more);
/* Adds what a container engine would. `folders` are the image's WORKDIR and VOLUMEs. */
void root_complete(char **folders, size_t count);
