#include "cgroup.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fatal.h"
#include "fs.h"
#include "processes.h"

#define ROOT "/sys/fs/cgroup"
#define CONTROLLERS "+cpu +memory +pids"
/* For the agent's buffers, vsock's, and the kernel's own free-page watermarks. */
#define RESERVE_KIB (12 << 10)

static struct cgroup workload = {.directory = -1};
static char command_pids[24];
static struct cgroup *spares, *retired, *limited;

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
	workload.limit = (available_kib - reserve_kib) << 10;
	snprintf(value, sizeof value, "%lu", workload.limit);
	must_set(ROOT "/workload/memory.max", value);
	snprintf(value, sizeof value, "%lu", tasks * 3 / 4);
	must_set(ROOT "/workload/pids.max", value);
	/* Less than the workload's, so that other commands start beside a fork bomb. */
	snprintf(command_pids, sizeof command_pids, "%lu", tasks / 2);
	workload.directory = open(ROOT "/workload", O_PATH | O_CLOEXEC);
	if (workload.directory < 0)
		fatal("cannot open " ROOT "/workload");
}

bool cgroups_enabled(void)
{
	return workload.directory >= 0;
}

struct cgroup *cgroups_workload(void)
{
	return &workload;
}

struct cgroup *cgroups_first_limited(void)
{
	return limited;
}

static void destroy(struct cgroup *g)
{
	if (g->limit) {
		struct cgroup **link = &limited;

		while (*link != g)
			link = &(*link)->next_limited;
		*link = g->next_limited;
	}
	close(g->events);
	close(g->memory_events);
	close(g->cpu_stat);
	close(g->directory);
	unlinkat(workload.directory, g->name, AT_REMOVEDIR);
	free(g);
}

static struct cgroup *create(void)
{
	static unsigned count;
	struct cgroup *g = must_realloc(NULL, sizeof *g);

	*g = (struct cgroup){0};
	snprintf(g->name, sizeof g->name, "%u", ++count);
	if (mkdirat(workload.directory, g->name, 0755) < 0) {
		free(g);
		return NULL;
	}
	g->directory = openat(workload.directory, g->name, O_PATH | O_CLOEXEC);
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

static bool write_limit(const struct cgroup *g)
{
	char value[24];

	snprintf(value, sizeof value, "%lu", g->limit + g->loan);
	return write_text(g->directory, "memory.max", value);
}

bool cgroup_limit_memory(struct cgroup *g, uint64_t bytes)
{
	g->spoiled = true;
	g->limit = bytes;
	g->next_limited = limited;
	limited = g;
	return write_limit(g);
}

void cgroup_lend(struct cgroup *g, uint64_t bytes)
{
	g->loan = bytes;
	write_limit(g);
}

static void read_file(const struct cgroup *g, const char *name, char *text, size_t capacity)
{
	int fd = openat(g->directory, name, O_RDONLY | O_CLOEXEC);

	read_start(fd, text, capacity);
	close(fd);
}

struct memory cgroup_memory(const struct cgroup *g)
{
	/* Unlike `anon`, the first two have tmpfs, and leave out what MADV_FREE has given back. */
	static const char *const kept[] = {"\nactive_anon ", "\ninactive_anon ", "\nunevictable ", "\nsock "};
	char current[24], stat[4096];

	read_file(g, "memory.current", current, sizeof current);
	read_file(g, "memory.stat", stat, sizeof stat);
	uint64_t most = g->limit + g->loan, data = number_after(stat, "\nkernel ");

	data -= MIN(number_after(stat, "\nslab_reclaimable "), data);
	for (size_t i = 0; i < sizeof kept / sizeof *kept; i++)
		data += number_after(stat, kept[i]);
	return (struct memory){
		.free = most - MIN(number_after(current, ""), most),
		.data = data,
		.cache = number_after(stat, "\nactive_file ") + number_after(stat, "\ninactive_file "),
		.faults = number_after(stat, "\npgmajfault "),
		.refaults = number_after(stat, "\nworkingset_refault_file "),
	};
}

bool cgroup_holds(const struct cgroup *g, pid_t pid)
{
	static const char parent[] = "0::/workload/";
	char text[256];

	process_read(pid, "cgroup", text, sizeof text);
	return g == &workload ? strstr(text, parent) != NULL : number_after(text, parent) == number_after(g->name, "");
}

bool cgroup_measure(struct cgroup *g, uint64_t *cpu_us)
{
	uint64_t kills = read_field(g->memory_events, "oom_kill ");
	uint64_t usage = read_field(g->cpu_stat, "usage_usec ");
	bool oom_killed = kills > g->oom_kills;

	*cpu_us = usage - MIN(usage, g->cpu_us);
	g->oom_kills = kills;
	g->cpu_us = usage;
	return oom_killed;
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
