/* A container's limits on memory and processes. It has no cgroups of its own to hold it to them. */
#pragma once
#include <stdint.h>

void budget_init(uint64_t memory_bytes, uint64_t processes);
/* Call when a command starts: memory is sampled from then until no process is left. */
void budget_watch(void);
/* Call in a command's leader, before it execs. */
void budget_limit_self(void);
