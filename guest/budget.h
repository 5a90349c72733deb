/* A container's limits on memory and processes. It has no cgroups of its own to hold it to them. */
#pragma once
#include <stdint.h>

void budget_init(uint64_t memory_bytes, uint64_t processes);
/* The bytes that all commands together may use. */
uint64_t budget_memory(void);
/* Call when a command starts: memory is sampled from then until no process is left. */
void budget_watch(void);
/* The CPU time of the processes with this mark, and of the children that they have reaped. */
uint64_t budget_cpu_us(uint64_t mark);
/* Call in a command's leader, before it execs. */
void budget_limit_self(void);
