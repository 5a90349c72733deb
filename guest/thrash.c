#include "thrash.h"

#include <fcntl.h>
#include <sys/param.h>

#include "cgroup.h"
#include "command.h"
#include "fs.h"
#include "loop.h"
#include "processes.h"

/* Linux reports each half second of which processes waited a fifth for memory. Until then nothing wakes. */
#define TRIGGER "some 100000 500000"
/* Reports further apart than this are of separate shortages. */
#define GAP_NS 2000000000ULL
/* A process has this long to get past a peak. */
#define PATIENCE_NS 3000000000ULL
/* How often it must have read its whole cache anew in that time. */
#define TURNOVERS 4
#define PAGE 4096
#define READ_BY_A_FAULT (128 << 10)

/* The one that Linux would choose. */
static void kill_largest(const struct cgroup *g)
{
	uint64_t highest = 0;
	pid_t victim = 0;

	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		char text[24];

		process_read(pid, "oom_score", text, sizeof text);
		uint64_t score = number_after(text, "");

		if (score > highest && cgroup_holds(g, pid)) {
			highest = score;
			victim = pid;
		}
	}
	if (victim)
		commands_kill_for_memory(victim);
}

/* With more room than this, what is read over and over may be data, in a job that will finish. */
static uint64_t least_room(const struct cgroup *g)
{
	return (2 << 20) + g->limit / 32;
}

/* The bytes that faults have read, as opposed to read(2), and not for the first time. */
static uint64_t reread(struct memory from, struct memory to)
{
	return MIN((to.refaults - from.refaults) * PAGE, (to.faults - from.faults) * READ_BY_A_FAULT);
}

/* Says whether it is short of room, and has faulted since the last report. */
static bool judge(struct cgroup *g, struct memory memory, uint64_t room)
{
	struct shortage *s = &g->shortage;
	uint64_t now = loop_now_ns();
	bool starved = room < least_room(g) && memory.faults > s->last.faults;

	if (!starved || now - s->last_ns > GAP_NS) {
		s->first_ns = now;
		s->first = memory;
	}
	s->last_ns = now;
	s->last = memory;
	if (now - s->first_ns >= PATIENCE_NS && reread(s->first, memory) > TURNOVERS * room) {
		kill_largest(g);
		s->last_ns = 0;
	}
	return starved;
}

static void on_pressure(int fd, uint32_t events, void *context)
{
	bool explained = false;

	(void)fd, (void)events, (void)context;
	for (struct cgroup *g = cgroups_first_limited(); g; g = g->next_limited) {
		struct memory own = cgroup_memory(g);

		explained |= judge(g, own, own.cache + g->limit - MIN(own.used, g->limit));
	}
	struct memory all = cgroup_memory(cgroups_workload());

	/*
	 * A command that thrashes under its own limit says nothing about the others. What is free under
	 * this limit is no room, since the agent or the kernel may have taken it.
	 */
	judge(cgroups_workload(), all, explained ? UINT64_MAX : all.cache);
}

void thrash_init(void)
{
	int fd = open("/proc/pressure/memory", O_RDWR | O_NONBLOCK | O_CLOEXEC);

	/* A kernel without CONFIG_PSI runs sandboxes all the same. The NUL is part of the trigger. */
	if (write_all(fd, TRIGGER, sizeof TRIGGER))
		loop_watch(fd, EPOLLPRI, on_pressure, NULL);
}
