/* The files that a container engine adds to an image, and that programs therefore expect. */
#pragma once
#include <stdbool.h>
#include <sys/stat.h>

void etc_init(void);
/* Writes the name to /etc/hostname and /etc/hosts. A sandbox where they cannot be written still works. */
void etc_set_hostname(const char *hostname);
/* The agent has written `path`, by itself or for the host. */
void etc_note_written(const char *path);
/* Whether the file is there for this sandbox alone, and so is none of its changes. No leading slash. */
bool etc_is_ours(const char *path, const struct stat *status);
