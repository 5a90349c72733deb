/* A cgroup for each command, under one that leaves the agent room. Only microVMs have them. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct cgroup {
	struct cgroup *next;
	char name[16];
	int directory, events, memory_events, cpu_stat;
	bool spoiled; /* never to be used again */
	uint64_t oom_kills, cpu_us; /* the counters when it was last measured */
};

void cgroups_init(void);
bool cgroups_enabled(void);
/* The bytes that all commands together may use. */
uint64_t cgroups_memory(void);
/* An empty cgroup, or NULL with errno set. */
struct cgroup *cgroup_take(void);
bool cgroup_limit_memory(struct cgroup *g, uint64_t bytes);
/* What happened in it since it was taken. */
void cgroup_measure(struct cgroup *g, bool *oom_killed, uint64_t *cpu_us);
/* Since the last `cgroup_measure`. */
uint64_t cgroup_cpu_us(const struct cgroup *g);
bool cgroup_is_empty(const struct cgroup *g);
void cgroup_kill(struct cgroup *g);
/* Gives back one that is empty and was measured after its last process ended. */
void cgroup_recycle(struct cgroup *g);
/* Gives back any other. It is removed once its processes have gone. */
void cgroup_retire(struct cgroup *g);
void cgroups_remove_retired(void);
/* Makes the next command's cgroup ahead of time. */
void cgroups_make_spare(void);
