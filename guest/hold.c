#include "hold.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/param.h>

#include "command.h"

static int bytes_in(int pipe)
{
	int size = 0;

	ioctl(pipe, FIONREAD, &size);
	return size;
}

static bool awaits_stdin(const struct input *in)
{
	return in->fd >= 0 && in->promised && !buffer_size(&in->backlog);
}

static bool awaits_read(const struct output *o)
{
	return o->fd >= 0 && o->lossless && o->total - o->acknowledged == o->ring;
}

/* The pipes tell whether the command has had to stop. A terminal does not. */
static bool is_blocked(const struct command *c)
{
	bool terminal = c->out[0].terminal, blocked = awaits_stdin(&c->in) && (terminal || !bytes_in(c->in.fd));

	/* A pipe is full once its pages are taken, and each may hold little more than half. */
	for (const struct output *o = c->out; o < c->out + 2; o++)
		blocked |= awaits_read(o) && (terminal || bytes_in(o->fd) >= fcntl(o->fd, F_GETPIPE_SZ) / 4);
	return blocked;
}

void hold_start(struct command *c, uint64_t now_ns)
{
	if (!c->hold.since_ns && (awaits_stdin(&c->in) || awaits_read(&c->out[0]) || awaits_read(&c->out[1])))
		c->hold.since_ns = now_ns;
}

struct hold hold_until(const struct command *c, uint64_t now_ns)
{
	uint64_t ns = c->pid && c->hold.since_ns && is_blocked(c) ? now_ns - c->hold.since_ns : 0;

	return (struct hold){0, c->hold.total_ns + ns, MAX(c->hold.longest_ns, ns)};
}
