#include "budget.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#include "command.h"
#include "fatal.h"
#include "fs.h"
#include "loop.h"
#include "mark.h"
#include "processes.h"

/* A process can fault in some tens of MiB in this time. */
#define SAMPLE_NS 20000000
/* While every process sleeps, samples are a share of that time apart, up to a limit. */
#define QUIET_SHARE 8
#define LONGEST_SAMPLE_NS 250000000
#define CONFIRMATIONS 3
#define KCMP_VM 1 /* musl has no kernel headers */

struct census {
	uint64_t kib, largest_kib;
	pid_t largest;
};

struct process {
	pid_t pid;
	uint64_t cpu_ns, mark, resident_kib;
};

static uint64_t memory_kib, process_limit;
static int timer = -1;
/* What the last sample found, in order of pid. */
static struct buffer sampled;
static uint64_t interval_ns, quiet_ns; /* the interval is zero while no sample is due */
static pid_t victim;

static uint64_t proportional_kib(pid_t pid)
{
	char text[4096];

	/* Between vfork and exec, a child shows all of its parent's memory as its own. */
	process_read(pid, "status", text, sizeof text);
	if (syscall(SYS_kcmp, pid, number_after(text, "\nPPid:"), KCMP_VM, 0, 0) == 0)
		return 0;
	process_read(pid, "smaps_rollup", text, sizeof text);
	return number_after(text, "\nPss_Anon:") + number_after(text, "\nPss_Shmem:");
}

static const struct process *first_sampled(void)
{
	return (const struct process *)sampled.data;
}

static const struct process *end_of_sampled(void)
{
	return sampled.data ? (const struct process *)(sampled.data + sampled.end) : NULL;
}

static uint64_t cpu_ns(pid_t pid)
{
	struct timespec time = {0};
	clockid_t clock;

	if (clock_getcpuclockid(pid, &clock) == 0)
		clock_gettime(clock, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

/* Says whether any process has run. One that has not cannot have grown, and is not measured again. */
static bool sample(void)
{
	static struct buffer spare;
	const struct process *old = first_sampled(), *end = end_of_sampled();
	struct buffer found = spare;
	bool ran = false;

	found.end = 0;
	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		struct process p = {.pid = pid, .cpu_ns = cpu_ns(pid)};

		while (old != end && old->pid < pid)
			old++;
		if (old != end && old->pid == pid && old->cpu_ns == p.cpu_ns) {
			p = *old;
		} else {
			p.mark = mark_of(pid);
			p.resident_kib = process_resident_kib(pid);
			ran = true;
		}
		buffer_append(&found, &p, sizeof p);
	}
	ran |= found.end != sampled.end;
	spare = sampled;
	sampled = found;
	return ran;
}

/* Of the processes with this mark; zero is all. */
static struct census take_census(bool proportional, uint64_t mark)
{
	struct census census = {0};

	for (const struct process *p = first_sampled(); p != end_of_sampled(); p++) {
		/* What the last victim holds is about to be free. */
		if ((mark && p->mark != mark) || p->pid == victim)
			continue;
		uint64_t kib = proportional ? proportional_kib(p->pid) : p->resident_kib;

		census.kib += kib;
		if (kib > census.largest_kib) {
			census.largest_kib = kib;
			census.largest = p->pid;
		}
	}
	return census;
}

static void sample_in(uint64_t ns)
{
	/* One shot, so that a slow census cannot take all of the agent's time. */
	timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = interval_ns = ns}, NULL);
}

static void enforce(uint64_t mark, uint64_t limit_kib)
{
	struct census census = take_census(false, mark);

	/* Shares shift when a process forks or exits during a census, so one alone is no proof. */
	for (int i = 0; i < CONFIRMATIONS && census.kib > limit_kib; i++)
		census = take_census(true, mark);
	if (census.kib > limit_kib) {
		victim = census.largest;
		commands_kill_for_memory(victim);
	}
}

static void on_timer(int fd, uint32_t events, void *context)
{
	uint64_t expirations;

	(void)events, (void)context;
	if (read(fd, &expirations, sizeof expirations) < 0)
		return;
	if (victim && kill(victim, 0) < 0)
		victim = 0;
	bool ran = sample();

	quiet_ns = ran ? 0 : quiet_ns + interval_ns;
	for (const struct command *c = commands_first(); c; c = c->next) {
		if (!c->memory_limit || !c->pid)
			continue;
		quiet_ns = 0; /* its result depends on the next sample */
		if (ran)
			enforce(c->mark, c->memory_limit >> 10);
	}
	if (ran)
		enforce(0, memory_kib);
	sample_in(sampled.end ? MIN(MAX(SAMPLE_NS, quiet_ns / QUIET_SHARE), LONGEST_SAMPLE_NS) : 0);
}

/* A CPU limit on the agent would have the kernel kill it, and that looks like the host's doing. */
static void refuse_prlimit_on_agent(void)
{
	enum { LOAD = 0x20, AND = 0x54, IF_EQUAL = 0x15, RETURN = 0x06 }; /* classic BPF */
	enum { NUMBER = 0, ARCH = 4, FIRST_ARGUMENT = 16, NEW_LIMIT = 32 }; /* in struct seccomp_data */
	enum { I386 = 0x40000003, I386_PRLIMIT = 340, X32_BIT = 0x40000000, SET_MODE_FILTER = 1, SPEC_ALLOW = 4 };
	static const struct {
		uint16_t code;
		uint8_t skip_if_true, skip_if_false;
		uint32_t operand;
	} filter[] = {
		{LOAD, 0, 0, ARCH},
		{IF_EQUAL, 0, 2, I386},
		{LOAD, 0, 0, NUMBER},
		{IF_EQUAL, 3, 9, I386_PRLIMIT},
		{LOAD, 0, 0, NUMBER},
		{AND, 0, 0, ~X32_BIT},
		{IF_EQUAL, 0, 6, SYS_prlimit64},
		{LOAD, 0, 0, FIRST_ARGUMENT},
		{IF_EQUAL, 0, 4, 1},
		{LOAD, 0, 0, NEW_LIMIT},
		{IF_EQUAL, 0, 3, 0},
		{LOAD, 0, 0, NEW_LIMIT + 4},
		{IF_EQUAL, 0, 1, 0},
		{RETURN, 0, 0, 0x7fff0000}, /* allow */
		{RETURN, 0, 0, 0x00050000 | EPERM},
	};
	const struct {
		unsigned short length;
		const void *filter;
	} program = {sizeof filter / sizeof *filter, filter};

	/* A kernel without seccomp runs sandboxes all the same. */
	syscall(SYS_seccomp, SET_MODE_FILTER, SPEC_ALLOW, &program);
}

void budget_init(uint64_t memory_bytes, uint64_t processes)
{
	refuse_prlimit_on_agent();
	memory_kib = memory_bytes >> 10;
	/* The agent keeps some back, so that it can start a command beside a fork bomb. */
	process_limit = processes - processes / 8;
	timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
	if (timer < 0)
		fatal("cannot watch the sandbox's memory");
	loop_watch(timer, EPOLLIN, on_timer, NULL);
}

uint64_t budget_memory(void)
{
	return memory_kib << 10;
}

void budget_watch(void)
{
	quiet_ns = 0;
	if (timer >= 0 && interval_ns != SAMPLE_NS)
		sample_in(SAMPLE_NS);
}

uint64_t budget_cpu_us(uint64_t mark)
{
	uint64_t us = 0;

	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		unsigned long user, system;
		char text[512], *fields;

		if (mark_of(pid) != mark)
			continue;
		us += cpu_ns(pid) / 1000;
		process_read(pid, "stat", text, sizeof text);
		if ((fields = strrchr(text, ')')) &&
		    sscanf(fields, ") %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lu %lu", &user, &system) == 2)
			us += (user + system) * 1000000 / sysconf(_SC_CLK_TCK);
	}
	return us;
}

void budget_limit_self(void)
{
	/* Since Linux 5.14 this is counted in each user namespace, and so in each sandbox. */
	if (process_limit)
		prlimit(0, RLIMIT_NPROC, &(struct rlimit){process_limit, process_limit}, NULL);
}
