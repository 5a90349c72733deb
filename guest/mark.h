/*
 * Tells commands' process trees apart where there are no cgroups. Each command gets its own value
 * of RLIMIT_LOCKS, which Linux ignores, and which passes through fork, exec, setsid and setuid.
 */
#pragma once
#include <stdint.h>

uint64_t mark_new(void);
void mark_self(uint64_t mark);
void mark_kill(uint64_t mark);
