/* The files that a container engine adds to an image, and that programs therefore expect. */
#pragma once

void etc_init(void);
/* Writes the name to /etc/hostname and /etc/hosts. A sandbox where they cannot be written still works. */
void etc_set_hostname(const char *hostname);
