/* Tar archives on stdin and stdout, for images that have no tar. A failure ends the process. */
#pragma once
#include <stdbool.h>

/* sandboxd/engine/tools.py has these too. */
enum { EXIT_NO_FILE = 3, EXIT_BAD_ARCHIVE = 4 };

/* Writes `path` and all below it, under `name`. */
void pack(const char *path, const char *name);
/* An empty `owner` keeps the archive's. With `strict`, no folder replaces a file, nor a file a folder. */
void unpack(const char *folder, const char *owner, bool make_folder, bool strict);
/* Unpacks an OCI layer on the root, and says "done". Whiteouts must be in the order of changes.c. */
void apply_layer(void);
