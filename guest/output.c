#include "output.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <unistd.h>

#include "fatal.h"
#include "loop.h"

/* More than a terminal holds. It does not tell how much is waiting. */
#define TERMINAL_BACKLOG (128 << 10)

static char discarded[64 << 10];

static void on_unwanted(int fd, uint32_t events, void *context)
{
	(void)context;
	if (!(events & EPOLLIN) || read(fd, discarded, sizeof discarded) == 0)
		loop_close(&fd);
}

/* A background child may hold the pipe. Closing it would send that child SIGPIPE. */
static void discard_rest(struct output *o)
{
	if (o->fd >= 0)
		loop_watch(o->fd, EPOLLIN, on_unwanted, NULL);
	o->fd = -1;
}

static size_t position(const struct output *o, uint64_t offset)
{
	return offset < o->head ? offset : o->head + (offset - o->head) % o->ring;
}

static void grow(struct output *o)
{
	bool was_small = o->data == o->small;

	o->allocated = MIN(MAX(4 * o->allocated, sizeof discarded), o->head + o->ring);
	o->data = must_realloc(was_small ? NULL : o->data, o->allocated);
	if (was_small)
		memcpy(o->data, o->small, sizeof o->small);
}

/* Where the next bytes go, and how many may. */
static size_t find_room(struct output *o, char **room)
{
	size_t size = sizeof discarded;

	*room = discarded;
	if (o->ring) {
		size_t at = position(o, o->total);

		if (at == o->allocated)
			grow(o);
		*room = o->data + at;
		size = MIN(o->allocated, o->head + o->ring) - at;
	}
	if (o->lossless)
		size = MIN(size, o->ring - (o->total - o->acknowledged));
	return MIN(size, o->limit - o->total);
}

static void on_readable(int fd, uint32_t events, void *context);

/* Reads once, and says whether that gave anything. */
static bool pull(struct output *o, bool writers_gone)
{
	char *room;
	size_t size = find_room(o, &room);

	if (!size) {
		loop_watch(o->fd, 0, on_readable, o);
		return false;
	}
	ssize_t got = read(o->fd, room, size);

	if (got > 0)
		o->total += got;
	if (o->terminal ? got < 0 && errno == EIO : got == 0 || (writers_gone && got < (ssize_t)size))
		loop_close(&o->fd);
	else if (o->total == o->limit || (got < 0 && o->limit != UINT64_MAX))
		discard_rest(o);
	return got > 0;
}

static void pull_the_rest(struct output *o)
{
	while (o->fd >= 0 && pull(o, false))
		;
}

static void on_readable(int fd, uint32_t events, void *context)
{
	struct output *o = context;

	(void)fd;
	if (events & EPOLLIN || o->terminal)
		pull(o, events & EPOLLHUP);
	else
		loop_close(&o->fd);
}

void output_open(struct output *o, int fd, size_t max_output, bool lossless)
{
	o->fd = fd;
	o->lossless = lossless;
	o->terminal = false;
	o->data = o->small;
	o->allocated = sizeof o->small;
	o->head = lossless ? 0 : max_output / 2;
	o->ring = lossless ? MAX(max_output, sizeof o->small) : max_output - o->head;
	o->total = o->acknowledged = 0;
	o->limit = UINT64_MAX;
	if (fd >= 0)
		loop_watch(fd, EPOLLIN, on_readable, o);
}

void output_finish(struct output *o)
{
	int waiting = TERMINAL_BACKLOG;

	if (o->fd < 0)
		return;
	if (!o->terminal && ioctl(o->fd, FIONREAD, &waiting) < 0)
		waiting = 0;
	o->limit = o->total + waiting;
	if (!waiting)
		discard_rest(o);
	pull_the_rest(o);
}

void output_abandon(struct output *o)
{
	discard_rest(o);
	if (o->data != o->small)
		free(o->data);
	output_open(o, -1, 0, false);
}

void output_acknowledge(struct output *o, uint64_t offset)
{
	offset = MIN(offset, o->total);
	if (!o->lossless || offset <= o->acknowledged)
		return;
	o->acknowledged = offset;
	if (o->fd >= 0)
		loop_watch(o->fd, EPOLLIN, on_readable, o);
	if (o->limit != UINT64_MAX)
		pull_the_rest(o);
}

size_t output_span(const struct output *o, uint64_t *offset)
{
	if (*offset >= o->total)
		return 0;
	if (o->total > o->head + o->ring) {
		if (*offset < o->head)
			return o->head - *offset;
		*offset = MAX(*offset, o->total - o->ring);
	}
	return o->total - *offset;
}

void output_copy(const struct output *o, uint64_t offset, size_t size, struct buffer *to)
{
	while (size) {
		size_t at = position(o, offset), part = MIN(size, o->head + o->ring - at);

		buffer_append(to, o->data + at, part);
		offset += part;
		size -= part;
	}
}
