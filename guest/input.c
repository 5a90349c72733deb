#include "input.h"

#include <errno.h>
#include <sys/param.h>
#include <unistd.h>

#include "loop.h"
#include "wire.h"

void input_close(struct input *in)
{
	loop_close(&in->fd);
	buffer_free(&in->backlog);
}

/* Returns how much is dealt with. When nobody reads any more, that is everything. */
static size_t push(struct input *in, const char *data, size_t size)
{
	ssize_t sent = size ? write(in->fd, data, size) : 0;

	if (sent >= 0 || errno == EAGAIN)
		return MAX(sent, 0);
	in->ending = true;
	return size;
}

static void on_writable(int fd, uint32_t events, void *context);

static void settle(struct input *in)
{
	if (in->ending && !buffer_size(&in->backlog))
		input_close(in);
	else
		loop_watch(in->fd, buffer_size(&in->backlog) ? EPOLLOUT : 0, on_writable, in);
}

static void on_writable(int fd, uint32_t events, void *context)
{
	struct input *in = context;

	(void)fd;
	/* A terminal that nobody has open any more stays full for ever. */
	if (events & EPOLLHUP) {
		input_close(in);
		return;
	}
	buffer_consume(&in->backlog, push(in, buffer_front(&in->backlog), buffer_size(&in->backlog)));
	settle(in);
}

void input_feed(struct input *in, uint64_t offset, const char *data, size_t size, bool last)
{
	if (in->fd < 0 || in->ending || offset > in->received)
		return;
	size_t done = MIN(in->received - offset, size);

	in->received += size - done;
	in->ending = last;
	in->promised = !last && size == PIECE;
	if (!buffer_size(&in->backlog))
		done += push(in, data + done, size - done);
	buffer_append(&in->backlog, data + done, size - done);
	settle(in);
}
