#include "command.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "budget.h"
#include "cgroup.h"
#include "fatal.h"
#include "fs.h"
#include "loop.h"
#include "mark.h"
#include "spawn.h"
#include "terminal.h"
#include "waiters.h"

enum { THEN_WAIT = 1, MORE_STDIN = 2, LOSSLESS = 4, LEND_OVERLAY = 8, LINGER = 16 };
#define APPEND UINT64_MAX
/* As long as Docker waits for an exec's streams. */
#define LINGER_NS 2000000000ULL
#define SMALL_AGENT_KIB 4096

struct launch {
	uint32_t flags, max_output;
	uint64_t backstop_ns, memory_limit;
	uint32_t rows, columns; /* of its terminal; zero is none */
	const char *user, *stdin_data;
	size_t stdin_size;
	struct spawn spawn;
};

static struct command *commands;
static struct command *unused; /* musl's free() would hand the pages back after every command */
static int null_device;
static bool untidy = true;

static uint64_t own_peak_kib(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_maxrss;
}

static struct command *find(const char *id)
{
	struct command *c = commands;

	while (c && (c->released || strcmp(c->id, id)))
		c = c->next;
	return c;
}

/* Answers the request itself if there is no such command to act on. */
static struct command *find_or_refuse(struct request *r, const char *id)
{
	if (refuse_malformed(r))
		return NULL;
	struct command *c = find(id);

	if (c && !c->verdict.refusal)
		return c;
	reply_verdict(r->serial, c ? c->verdict : (struct verdict){NO_COMMAND, 0});
	return NULL;
}

static struct command *create(const char *id)
{
	struct command *c = unused ?: must_realloc(NULL, sizeof *c);

	unused = NULL;
	memset(c, 0, offsetof(struct command, out));
	strcpy(c->id, id);
	c->in.fd = -1;
	for (int i = 0; i < 2; i++)
		output_open(&c->out[i], -1, 0, false);
	c->next = commands;
	return commands = c;
}

static void destroy(struct command *c)
{
	struct command **link = &commands;

	while (*link != c)
		link = &(*link)->next;
	*link = c->next;
	if (c->cgroup) {
		cgroup_retire(c->cgroup);
		untidy = true;
	}
	free(unused);
	unused = c;
}

static void release(struct command *c)
{
	waiters_refuse(c);
	c->released = true;
	input_close(&c->in);
	for (int i = 0; i < 2; i++)
		output_abandon(&c->out[i]);
	if (!c->pid)
		destroy(c);
}

static void finish_output(struct command *c)
{
	c->lingers = false;
	for (int i = 0; i < 2; i++)
		output_finish(&c->out[i]);
}

static void finish(struct command *c, int status, const struct rusage *usage)
{
	c->pid = 0;
	c->just_exited = untidy = true;
	c->wall_ns = loop_now_ns() - c->started_ns;
	c->signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
	c->exit_code = c->signal ? 128 + c->signal : (uint32_t)WEXITSTATUS(status);
	c->cpu_us = (usage->ru_utime.tv_sec + usage->ru_stime.tv_sec) * 1000000ULL +
		    usage->ru_utime.tv_usec + usage->ru_stime.tv_usec;
	/* A leader borrows the agent's memory until its exec, so a peak up to a large agent's says nothing. */
	if (c->borrowed_kib <= SMALL_AGENT_KIB || (uint64_t)usage->ru_maxrss > c->borrowed_kib + SMALL_AGENT_KIB)
		c->peak_kib = usage->ru_maxrss;
	if (c->cgroup)
		c->oom_killed |= cgroup_measure(c->cgroup, &c->cpu_us);
	input_close(&c->in);
	if (!c->lingers)
		finish_output(c);
	if (c->released)
		destroy(c);
}

static void on_child(int fd, uint32_t events, void *context)
{
	struct signalfd_siginfo info;
	struct rusage usage;
	int status;

	(void)events, (void)context;
	if (read(fd, &info, sizeof info) < 0)
		return;
	/* Orphans can die as fast as they are reaped, so the rest of the loop gets a turn in between. */
	for (int reaped = 0; reaped < 64; reaped++) {
		pid_t pid = wait4(-1, &status, WNOHANG | __WALL, &usage);
		struct command *c = commands;

		if (pid <= 0)
			return;
		untidy = true;
		while (c && c->pid != pid)
			c = c->next;
		if (c)
			finish(c, status, &usage);
	}
	kill(getpid(), SIGCHLD);
}

static void kill_tree(struct command *c)
{
	if (c->pid) {
		siginfo_t exited = {0};

		/* One that has exited and only waits to be reaped ended by itself. */
		waitid(P_PID, c->pid, &exited, WEXITED | WNOHANG | WNOWAIT);
		c->killed |= !exited.si_pid;
	}
	c->backstop_ns = 0;
	if (c->cgroup)
		cgroup_kill(c->cgroup);
	else if (c->mark)
		mark_kill(c->mark);
	/* Whatever else it has left, the leader cannot leave its process group. */
	if (c->pid)
		kill(-c->pid, SIGKILL);
}

/* Gives one end to the agent, non-blocking, and returns the other. */
static int open_pipe(int *ours, int our_end)
{
	int ends[2];

	if (pipe2(ends, O_CLOEXEC) < 0)
		return -1;
	fcntl(ends[our_end], F_SETFL, O_NONBLOCK);
	*ours = ends[our_end];
	return ends[!our_end];
}

static bool connect_stdio(struct command *c, struct launch *l)
{
	int *stdio = l->spawn.stdio;

	for (int i = 0; i < 2; i++) {
		int ours = -1;

		stdio[1 + i] = open_pipe(&ours, 0);
		output_open(&c->out[i], ours, l->max_output, l->flags & LOSSLESS);
	}
	stdio[0] = l->stdin_size || l->flags & MORE_STDIN ? open_pipe(&c->in.fd, 1) : null_device;
	input_feed(&c->in, 0, l->stdin_data, l->stdin_size, !(l->flags & MORE_STDIN));
	return stdio[0] >= 0 && stdio[1] >= 0 && stdio[2] >= 0;
}

static bool connect_terminal(struct command *c, struct launch *l)
{
	int *stdio = l->spawn.stdio, master = terminal_open(l->rows, l->columns, stdio);

	output_open(&c->out[0], master, l->max_output, l->flags & LOSSLESS);
	c->out[0].terminal = true;
	c->in.fd = fcntl(master, F_DUPFD_CLOEXEC, 0);
	input_feed(&c->in, 0, l->stdin_data, l->stdin_size, false);
	return c->in.fd >= 0 && stdio[0] >= 0 && stdio[1] >= 0 && stdio[2] >= 0;
}

static bool assign_tree(struct command *c, struct spawn *s)
{
	s->cgroup = -1;
	if (!cgroups_enabled())
		s->mark = c->mark = mark_new();
	else if ((c->cgroup = cgroup_take()))
		s->cgroup = c->cgroup->directory;
	if (c->cgroup && c->memory_limit)
		return cgroup_limit_memory(c->cgroup, c->memory_limit);
	return c->mark || c->cgroup;
}

static void start(struct command *c, struct launch *l)
{
	struct spawn *s = &l->spawn;

	user_find(l->user, &s->user);
	if (l->memory_limit > (cgroups_enabled() ? cgroups_workload()->limit : budget_memory())) {
		c->verdict.refusal = TOO_MUCH_MEMORY;
		return;
	}
	c->memory_limit = l->memory_limit;
	c->lingers = l->flags & LINGER && l->flags & LOSSLESS;
	if (own_peak_kib() > SMALL_AGENT_KIB) /* forget the peak, which may be of output that has gone */
		write_text(AT_FDCWD, "/proc/self/clear_refs", "5");
	c->started_ns = loop_now_ns();
	c->backstop_ns = l->backstop_ns ? c->started_ns + l->backstop_ns : 0;
	s->verdict = (struct verdict){0};
	s->terminal = l->rows;
	s->lend_overlay = l->flags & LEND_OVERLAY;
	c->pid = (s->terminal ? connect_terminal : connect_stdio)(c, l) && assign_tree(c, s) ? spawn(s) : -1;
	c->borrowed_kib = own_peak_kib();
	c->first_pid = MAX(c->pid, 0);
	c->verdict = s->verdict;
	budget_watch();
	/* The sandbox's own code used up its processes or its memory, so this is a result. */
	if (c->pid < 0) {
		int error = errno;

		/* A terminal that was sent ^S would block the agent. */
		fcntl(s->stdio[2], F_SETFL, O_NONBLOCK);
		dprintf(s->stdio[2], "sandboxd: %.1024s: cannot start: %s; end some of the sandbox's processes\n",
			s->argv[0], strerror(error));
		if (c->cgroup)
			c->cgroup->spoiled = true;
		finish(c, EXIT_CANNOT_RUN << 8, &(struct rusage){0});
	}
	for (int i = 0; i < 3; i++)
		if (s->stdio[i] != null_device)
			close(s->stdio[i]);
}

static void take_strings(struct request *r, char **strings, size_t count)
{
	while (count--)
		*strings++ = take_string(r);
	*strings = NULL;
}

static void take_launch(struct request *r, struct launch *l)
{
	static struct buffer pointers;

	l->flags = take_u32(r);
	l->max_output = take_u32(r);
	l->backstop_ns = take_u64(r);
	size_t argc = take_u32(r), envc = take_u32(r);

	if (!argc || argc + envc > (size_t)(r->end - r->next)) {
		r->malformed = true;
		argc = envc = 0;
	}
	l->spawn.argv = (char **)buffer_reserve(&pointers, (argc + envc + SPAWN_EXTRA_ENV + 2) * sizeof(char *));
	l->spawn.env = l->spawn.argv + argc + 1;
	l->spawn.cwd = take_string(r);
	l->user = take_string(r);
	take_strings(r, l->spawn.argv, argc);
	take_strings(r, l->spawn.env, envc);
	l->stdin_data = take_rest(r, &l->stdin_size);
}

static void start_or_join(struct request *r, struct launch launch)
{
	const char *id = take_string(r);

	take_launch(r, &launch);
	r->malformed |= strlen(id) > MAX_COMMAND_ID;
	/* A repeated start whose command is gone was released meanwhile, and must not run again. */
	if (!r->malformed && !r->repeated && !find(id))
		start(create(id), &launch);
	struct command *c = find_or_refuse(r, id);

	if (c && launch.flags & THEN_WAIT)
		waiters_add(r->serial, c, FOR_EXIT, 0, 0);
	else if (c)
		reply_ok(r->serial);
}

void handle_start(struct request *r)
{
	start_or_join(r, (struct launch){0});
}

static void start_with(struct request *r, uint64_t stack_limit)
{
	struct launch launch = {.memory_limit = take_u64(r), .spawn.stack_limit = stack_limit};

	launch.rows = take_u32(r);
	launch.columns = take_u32(r);
	start_or_join(r, launch);
}

void handle_start_with(struct request *r)
{
	start_with(r, 0);
}

void handle_start_with_stack(struct request *r)
{
	start_with(r, take_u64(r));
}

void handle_resize(struct request *r)
{
	const char *id = take_string(r);
	uint32_t rows = take_u32(r), columns = take_u32(r);
	struct command *c = find_or_refuse(r, id);

	if (!c)
		return;
	if (c->out[0].terminal)
		terminal_resize(MAX(c->in.fd, c->out[0].fd), rows, columns);
	reply_ok(r->serial);
}

static uint64_t cpu_so_far_us(const struct command *c)
{
	if (!c->pid)
		return c->cpu_us;
	return c->cgroup ? cgroup_cpu_us(c->cgroup) : budget_cpu_us(c->mark);
}

void handle_describe(struct request *r)
{
	struct command *c = find_or_refuse(r, take_string(r));

	if (!c)
		return;
	struct hold hold = hold_until(c, loop_now_ns());
	uint64_t facts[] = {c->first_pid, c->out[0].terminal, c->out[0].acknowledged, c->out[1].acknowledged,
			    c->pid ? MAX(loop_now_ns() - c->started_ns, 1) : 0,
			    hold.total_ns, hold.longest_ns, hold.total_ns ? cpu_so_far_us(c) : 0};

	reply_begin(r->serial);
	buffer_append(&replies, facts, sizeof facts);
	reply_end();
}

void handle_wait(struct request *r)
{
	struct command *c = find_or_refuse(r, take_string(r));

	if (c)
		waiters_add(r->serial, c, FOR_EXIT, 0, 0);
}

void handle_read(struct request *r)
{
	const char *id = take_string(r);
	uint64_t stdout_offset = take_u64(r), stderr_offset = take_u64(r);
	struct command *c = find_or_refuse(r, id);

	if (!c)
		return;
	c->hold = hold_until(c, loop_now_ns());
	output_acknowledge(&c->out[0], stdout_offset);
	output_acknowledge(&c->out[1], stderr_offset);
	waiters_add(r->serial, c, FOR_OUTPUT, stdout_offset, stderr_offset);
}

void handle_stdin(struct request *r)
{
	const char *id = take_string(r);
	uint64_t offset = take_u64(r);
	bool last = take_u32(r);
	size_t size;
	const char *data = take_rest(r, &size);
	struct command *c = find_or_refuse(r, id);

	if (!c)
		return;
	c->hold = hold_until(c, loop_now_ns());
	if (!r->repeated)
		input_feed(&c->in, offset == APPEND ? c->in.received : offset, data, size, last);
	waiters_add(r->serial, c, FOR_STDIN, 0, 0);
}

void handle_signal(struct request *r)
{
	const char *id = take_string(r);
	uint32_t number = take_u32(r);
	struct command *c = find_or_refuse(r, id);

	if (!c)
		return;
	if (c->pid && !r->repeated)
		kill(-c->pid, number);
	reply_ok(r->serial);
}

void handle_kill(struct request *r)
{
	struct command *c = find_or_refuse(r, take_string(r));

	if (!c)
		return;
	if (!r->repeated)
		kill_tree(c);
	reply_ok(r->serial);
}

void handle_release(struct request *r)
{
	struct command *c = find(take_string(r));

	if (c && !r->repeated && !r->malformed)
		release(c);
}

void commands_release_all(void)
{
	for (struct command *c = commands, *next; c; c = next) {
		next = c->next;
		release(c);
	}
}

void commands_kill_for_memory(pid_t pid)
{
	for (struct command *c = commands; c; c = c->next)
		c->oom_killed |= c->pid && (c->cgroup ? cgroup_holds(c->cgroup, pid) : c->mark == mark_of(pid));
	kill(pid, SIGKILL);
}

const struct command *commands_first(void)
{
	return commands;
}

void commands_tidy(void)
{
	bool idle = true;

	if (!untidy)
		return;
	untidy = false;
	for (struct command *c = commands; c; c = c->next) {
		/* One with background children keeps its cgroup, so that a kill still finds them. */
		if (c->just_exited && c->cgroup && cgroup_is_empty(c->cgroup)) {
			cgroup_recycle(c->cgroup);
			c->cgroup = NULL;
		}
		c->just_exited = false;
		idle &= !c->pid;
	}
	cgroups_remove_retired();
	if (idle)
		cgroups_make_spare();
}

/* Returns the time left. After ending the output that is zero, so that its readers are answered. */
static uint64_t linger(struct command *c, uint64_t now)
{
	uint64_t end = c->started_ns + c->wall_ns + LINGER_NS;

	if (now < end)
		return end - now;
	finish_output(c);
	return 0;
}

int commands_enforce_backstops(void)
{
	uint64_t now = 0, nearest = UINT64_MAX;

	for (struct command *c = commands; c; c = c->next) {
		if (!c->pid && c->lingers && (c->out[0].fd >= 0 || c->out[1].fd >= 0)) {
			uint64_t left = linger(c, loop_now_ns());

			nearest = MIN(nearest, left);
		}
		if (!c->pid || !c->backstop_ns)
			continue;
		now = now ?: loop_now_ns();
		hold_start(c, now);
		if (c->backstop_ns <= now)
			kill_tree(c);
		else
			nearest = MIN(nearest, c->backstop_ns - now);
	}
	return nearest == UINT64_MAX ? -1 : (int)MIN(nearest / 1000000 + 1, INT_MAX);
}

void commands_init(void)
{
	sigset_t signals;

	/* Commands would inherit what the agent's parent ignored. */
	for (int number = 1; number < NSIG; number++)
		signal(number, SIG_DFL);
	sigfillset(&signals);
	sigprocmask(SIG_SETMASK, &signals, NULL);
	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	int children = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);

	if (children < 0)
		fatal("cannot create a signalfd");
	loop_watch(children, EPOLLIN, on_child, NULL);
	null_device = open("/dev/null", O_RDONLY | O_CLOEXEC);
	if (null_device < 0)
		fatal("cannot open /dev/null");
}
