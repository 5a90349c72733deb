/* Pseudo-terminals for commands. */
#pragma once
#include <stdint.h>

/* Returns the master, non-blocking, and gives three descriptors of the other side. Each may be -1. */
int terminal_open(uint32_t rows, uint32_t columns, int stdio[3]);
void terminal_resize(int master, uint32_t rows, uint32_t columns);
