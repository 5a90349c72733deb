/* A walk over the sandbox's processes, the agent left out. One at a time. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Holds on to /proc, so that a command which unmounts it hides nothing. */
void processes_init(void);
/* These return zero at the end. */
pid_t processes_first(void);
pid_t processes_next(void);
/* The start of /proc/PID/FILE; an empty string if the process is gone. */
void process_read(pid_t pid, const char *file, char *text, size_t capacity);
/* Its memory that no file backs. Cheap, but counts a page once for each fork that shares it. */
uint64_t process_resident_kib(pid_t pid);
