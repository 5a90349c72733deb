#include "thrash.h"

#include <fcntl.h>
#include <sys/param.h>

#include "cgroup.h"
#include "command.h"
#include "fs.h"
#include "loop.h"
#include "processes.h"

/* Linux reports each half second in which processes waited 100 ms for memory. Until then nothing wakes. */
#define TRIGGER "some 100000 500000"
/* Reports further apart than this are of separate shortages. */
#define GAP_NS 2000000000ULL
/* A process has this long to get past a peak. */
#define PATIENCE_NS 3000000000ULL
/* How often it must have read its whole cache anew in that time. */
#define TURNOVERS 4
#define PAGE 4096
#define READ_BY_A_FAULT (128 << 10)

static int meminfo = -1;

static void kill_largest(const struct cgroup *g)
{
	uint64_t most_kib = 0;
	pid_t victim = 0;

	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		char score[24];
		uint64_t kib = process_resident_kib(pid);

		/* Zero is for one that has asked to be spared. Otherwise the score is too coarse to choose by. */
		process_read(pid, "oom_score", score, sizeof score);
		if (kib > most_kib && number_after(score, "") && cgroup_holds(g, pid)) {
			most_kib = kib;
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

/* At most this many bytes were read by faults, as opposed to read(2), and not for the first time. */
static uint64_t reread(struct memory from, struct memory to)
{
	return MIN((to.refaults - from.refaults) * PAGE, (to.faults - from.faults) * READ_BY_A_FAULT);
}

/* `room` is what its page cache can take. */
static void kill_if_thrashing(struct cgroup *g, struct memory memory, uint64_t room)
{
	struct shortage *s = &g->shortage;
	uint64_t now = loop_now_ns();
	bool goes_on = room < least_room(g) && memory.faults > s->last.faults && now - s->last_ns <= GAP_NS;
	bool due = now - s->first_ns >= PATIENCE_NS;

	if (goes_on && due && reread(s->first, memory) > TURNOVERS * room)
		kill_largest(g);
	if (!goes_on || due) {
		s->first_ns = now;
		s->first = memory;
	}
	s->last_ns = now;
	s->last = memory;
}

/* The agent or the kernel may have taken what is free under the commands' limit. */
static uint64_t room_for_all(struct memory all)
{
	char text[256];

	read_start(meminfo, text, sizeof text);
	return MIN(all.cache + all.free, MAX(all.cache, number_after(text, "MemAvailable:") << 10));
}

static void on_pressure(int fd, uint32_t events, void *context)
{
	bool explained = false;

	(void)fd, (void)events, (void)context;
	for (struct cgroup *g = cgroups_first_limited(); g; g = g->next_limited) {
		struct memory own = cgroup_memory(g);

		/* Faults at a command's own limit count for all commands too, but say nothing about the others. */
		explained |= own.free < least_room(g) && own.faults > g->shortage.last.faults;
		kill_if_thrashing(g, own, own.cache + own.free);
	}
	struct memory all = cgroup_memory(cgroups_workload());

	kill_if_thrashing(cgroups_workload(), all, explained ? UINT64_MAX : room_for_all(all));
}

void thrash_init(void)
{
	int pressure = open("/proc/pressure/memory", O_RDWR | O_NONBLOCK | O_CLOEXEC);

	meminfo = open("/proc/meminfo", O_RDONLY | O_CLOEXEC);
	/* A kernel without CONFIG_PSI runs sandboxes all the same. The NUL is part of the trigger. */
	if (write_all(pressure, TRIGGER, sizeof TRIGGER))
		loop_watch(pressure, EPOLLPRI, on_pressure, NULL);
}
