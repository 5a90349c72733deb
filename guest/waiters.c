#include "waiters.h"

#include <sys/param.h>

#include "fatal.h"

enum { COMPLETE = 1, KILLED = 2, OOM_KILLED = 4 };
/* The flags' upper bits, which the first release left zero, hold the peak. */
#define PEAK_SHIFT 4

struct __attribute__((packed)) progress {
	uint32_t flags, exit_code, signal;
	uint64_t wall_ns, cpu_us, offset[2];
	uint32_t size[2];
};

struct waiter {
	uint64_t serial, offset[2];
	struct command *command;
	enum wait_for what;
};

static struct waiter *waiters;
static size_t count, capacity;

void waiters_add(uint64_t serial, struct command *c, enum wait_for what, uint64_t stdout_offset,
		 uint64_t stderr_offset)
{
	if (count == capacity) {
		capacity = 2 * capacity + 8;
		waiters = must_realloc(waiters, capacity * sizeof *waiters);
	}
	waiters[count++] = (struct waiter){serial, {stdout_offset, stderr_offset}, c, what};
}

static bool answer_stdin(const struct waiter *w)
{
	uint32_t open = w->command->in.fd >= 0;

	if (buffer_size(&w->command->in.backlog))
		return false;
	reply_begin(w->serial);
	buffer_append(&replies, &open, sizeof open);
	reply_end();
	return true;
}

static bool answer_output(const struct waiter *w)
{
	const struct command *c = w->command;
	struct progress p = {0, c->exit_code, c->signal, c->wall_ns, c->cpu_us, {0}, {0}};
	bool complete = !c->pid, news = false;

	if (w->what == FOR_EXIT && c->pid)
		return false;
	for (int i = 0; i < 2; i++) {
		const struct output *o = &c->out[i];
		uint64_t offset = w->offset[i];

		if (w->what == FOR_EXIT && o->lossless)
			continue;
		size_t span = output_span(o, &offset);

		p.offset[i] = offset;
		p.size[i] = MIN(span, PIECE);
		news |= offset + span != w->offset[i];
		complete &= o->fd < 0 && offset + p.size[i] >= o->total;
	}
	if (!complete && !news)
		return false;
	p.flags = complete * COMPLETE | c->killed * KILLED | c->oom_killed * OOM_KILLED;
	p.flags |= MIN(c->peak_kib, UINT32_MAX >> PEAK_SHIFT) << PEAK_SHIFT;
	reply_begin(w->serial);
	buffer_append(&replies, &p, sizeof p);
	for (int i = 0; i < 2; i++)
		output_copy(&c->out[i], p.offset[i], p.size[i], &replies);
	reply_end();
	return true;
}

static bool answer(const struct waiter *w)
{
	return w->what == FOR_STDIN ? answer_stdin(w) : answer_output(w);
}

void waiters_answer(void)
{
	for (size_t i = count; i--;)
		if (answer(&waiters[i]))
			waiters[i] = waiters[--count];
}

void waiters_refuse(const struct command *c)
{
	for (size_t i = count; i--;) {
		if (waiters[i].command != c)
			continue;
		if (!answer(&waiters[i]))
			reply_verdict(waiters[i].serial, (struct verdict){NO_COMMAND, 0});
		waiters[i] = waiters[--count];
	}
}

void waiters_forget(void)
{
	count = 0;
}

void handle_cancel(struct request *r)
{
	uint64_t serial = take_u64(r);

	for (size_t i = count; i--;) {
		if (waiters[i].serial != serial)
			continue;
		reply_verdict(serial, (struct verdict){CANCELLED, 0});
		waiters[i] = waiters[--count];
	}
}
