/* A vfork that the sandbox's code cannot hold up by stopping the child. */
#pragma once
#include <sys/types.h>

/*
 * Runs `child` in the agent's memory, so that no page table is copied, and in `cgroup` unless that is -1.
 * Returns once it has run a program or ended: its pid, or -1 with errno set.
 */
pid_t vfork_into(int cgroup, int (*child)(void *), void *argument);
