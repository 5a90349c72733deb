/* Failures that the agent cannot outlive. */
#pragma once
#include <stddef.h>

/* Prints one line, ending in errno's text, and takes the sandbox down. */
_Noreturn void fatal(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* From now on, fatal() resets the machine. */
void fatal_resets_machine(void);
void fatal_only_exits(void);
void *must_realloc(void *old, size_t size);
