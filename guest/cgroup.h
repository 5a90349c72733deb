/* A cgroup for each command, under one that leaves the agent room. Only microVMs have them. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct memory {
	uint64_t free, cache; /* bytes left under the limit, and bytes of files that can be read again */
	uint64_t data; /* bytes that cannot be dropped */
	uint64_t faults, refaults; /* page faults that waited for a disk; pages read again after an eviction */
};

struct cgroup {
	struct cgroup *next, *next_limited;
	char name[16];
	int directory, events, memory_events, cpu_stat;
	bool spoiled; /* never to be used again */
	uint64_t oom_kills, cpu_us; /* the counters when it was last measured */
	uint64_t limit, loan; /* on its memory, where zero is none; what it has beyond that, for code */
	uint64_t faults; /* at the last report of pressure */
};

void cgroups_init(void);
bool cgroups_enabled(void);
/* The parent of all commands' cgroups. Its limit is what they may use together. */
struct cgroup *cgroups_workload(void);
/* A command's cgroup with a limit of its own. The other such follow through `next_limited`. */
struct cgroup *cgroups_first_limited(void);
/* An empty cgroup, or NULL with errno set. */
struct cgroup *cgroup_take(void);
bool cgroup_limit_memory(struct cgroup *g, uint64_t bytes);
void cgroup_lend(struct cgroup *g, uint64_t bytes);
struct memory cgroup_memory(const struct cgroup *g);
/* Whether the process is in it, or in one below. */
bool cgroup_holds(const struct cgroup *g, pid_t pid);
/* What happened in it since it was taken. Says whether Linux killed a process for its memory. */
bool cgroup_measure(struct cgroup *g, uint64_t *cpu_us);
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
