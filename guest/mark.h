/*
 * Tells commands' process trees apart where there are no cgroups. Each command gets its own value
 * of RLIMIT_LOCKS, which Linux ignores, and which passes through fork, exec, setsid and setuid.
 */
#pragma once
#include <stdint.h>
#include <sys/types.h>

uint64_t mark_new(void);
void mark_self(uint64_t mark);
/* Zero if the process is gone. */
uint64_t mark_of(pid_t pid);
void mark_kill(uint64_t mark);
