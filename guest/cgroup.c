#include "cgroup.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fatal.h"
#include "fs.h"

#define ROOT "/sys/fs/cgroup"
#define CONTROLLERS "+cpu +memory +pids"
/* For the agent's buffers, vsock's, and the kernel's own free-page watermarks. */
#define RESERVE_KIB (12 << 10)

static int workload = -1;
static uint64_t workload_kib;
static char command_pids[24];
static struct cgroup *spares, *retired;

static uint64_t read_field(int fd, const char *key)
{
	char text[512];

	read_start(fd, text, sizeof text);
	return number_after(text, key);
}

static uint64_t must_read_field(const char *path, const char *key)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	uint64_t value = read_field(fd, key);

	if (!value)
		fatal("cannot read %s", path);
	close(fd);
	return value;
}

static void must_set(const char *path, const char *value)
{
	if (!write_text(AT_FDCWD, path, value))
		fatal("cannot write \"%s\" to %s", value, path);
}

void cgroups_init(void)
{
	uint64_t available_kib = must_read_field("/proc/meminfo", "MemAvailable:");
	uint64_t tasks = MIN(must_read_field("/proc/sys/kernel/threads-max", ""),
			     must_read_field("/proc/sys/kernel/pid_max", ""));
	uint64_t reserve_kib = MIN(RESERVE_KIB + available_kib / 64, available_kib / 2);
	char value[24];

	must_set(ROOT "/cgroup.subtree_control", CONTROLLERS);
	mkdir(ROOT "/workload", 0755);
	must_set(ROOT "/workload/cgroup.subtree_control", CONTROLLERS);
	workload_kib = available_kib - reserve_kib;
	snprintf(value, sizeof value, "%luK", workload_kib);
	must_set(ROOT "/workload/memory.max", value);
	snprintf(value, sizeof value, "%lu", tasks * 3 / 4);
	must_set(ROOT "/workload/pids.max", value);
	/* Less than the workload's, so that other commands start beside a fork bomb. */
	snprintf(command_pids, sizeof command_pids, "%lu", tasks / 2);
	workload = open(ROOT "/workload", O_PATH | O_CLOEXEC);
	if (workload < 0)
		fatal("cannot open " ROOT "/workload");
}

bool cgroups_enabled(void)
{
	return workload >= 0;
}

uint64_t cgroups_memory(void)
{
	return workload_kib << 10;
}

static void destroy(struct cgroup *g)
{
	close(g->events);
	close(g->memory_events);
	close(g->cpu_stat);
	close(g->directory);
	unlinkat(workload, g->name, AT_REMOVEDIR);
	free(g);
}

static struct cgroup *create(void)
{
	static unsigned count;
	struct cgroup *g = must_realloc(NULL, sizeof *g);

	*g = (struct cgroup){0};
	snprintf(g->name, sizeof g->name, "%u", ++count);
	if (mkdirat(workload, g->name, 0755) < 0) {
		free(g);
		return NULL;
	}
	g->directory = openat(workload, g->name, O_PATH | O_CLOEXEC);
	g->events = openat(g->directory, "cgroup.events", O_RDONLY | O_CLOEXEC);
	g->memory_events = openat(g->directory, "memory.events", O_RDONLY | O_CLOEXEC);
	g->cpu_stat = openat(g->directory, "cpu.stat", O_RDONLY | O_CLOEXEC);
	if (g->cpu_stat >= 0 && write_text(g->directory, "pids.max", command_pids))
		return g;
	int error = errno;

	destroy(g);
	errno = error;
	return NULL;
}

struct cgroup *cgroup_take(void)
{
	struct cgroup *g = spares;

	if (!g)
		return create();
	spares = g->next;
	return g;
}

bool cgroup_limit_memory(struct cgroup *g, uint64_t bytes)
{
	char value[24];

	g->spoiled = true;
	snprintf(value, sizeof value, "%lu", bytes);
	return write_text(g->directory, "memory.max", value);
}

void cgroup_measure(struct cgroup *g, bool *oom_killed, uint64_t *cpu_us)
{
	uint64_t kills = read_field(g->memory_events, "oom_kill ");
	uint64_t usage = read_field(g->cpu_stat, "usage_usec ");

	*oom_killed = kills > g->oom_kills;
	*cpu_us = usage - MIN(usage, g->cpu_us);
	g->oom_kills = kills;
	g->cpu_us = usage;
}

uint64_t cgroup_cpu_us(const struct cgroup *g)
{
	uint64_t usage = read_field(g->cpu_stat, "usage_usec ");

	return usage - MIN(usage, g->cpu_us);
}

bool cgroup_is_empty(const struct cgroup *g)
{
	return !read_field(g->events, "populated ");
}

void cgroup_kill(struct cgroup *g)
{
	/* Some kernels kill a child that is cloned into a cgroup which was killed before. */
	g->spoiled = true;
	write_text(g->directory, "cgroup.kill", "1");
}

void cgroup_recycle(struct cgroup *g)
{
	if (g->spoiled) {
		destroy(g);
		return;
	}
	g->next = spares;
	spares = g;
}

void cgroup_retire(struct cgroup *g)
{
	g->next = retired;
	retired = g;
}

void cgroups_remove_retired(void)
{
	for (struct cgroup **link = &retired, *g; (g = *link);) {
		if (cgroup_is_empty(g)) {
			*link = g->next;
			destroy(g);
		} else {
			link = &g->next;
		}
	}
}

void cgroups_make_spare(void)
{
	if (cgroups_enabled() && !spares)
		spares = create();
}
