#include "loop.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

#include "fatal.h"

struct watch {
	loop_handler *handler;
	void *context;
	uint32_t events;
	uint32_t generation; /* tells an event for a closed descriptor from one for its successor */
};

static int epoll;
static struct watch *watches;
static int watch_count;

void loop_init(void)
{
	epoll = epoll_create1(EPOLL_CLOEXEC);
	if (epoll < 0)
		fatal("cannot create an epoll instance");
}

uint64_t loop_now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

void loop_watch(int fd, uint32_t events, loop_handler *handler, void *context)
{
	if (fd >= watch_count) {
		int count = 2 * fd + 32;

		watches = must_realloc(watches, count * sizeof *watches);
		memset(watches + watch_count, 0, (count - watch_count) * sizeof *watches);
		watch_count = count;
	}
	struct watch *w = &watches[fd];
	struct epoll_event event = {events, {.u64 = (uint64_t)w->generation << 32 | fd}};
	int change = !events ? EPOLL_CTL_DEL : w->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;

	if (events != w->events && epoll_ctl(epoll, change, fd, &event) < 0)
		fatal("cannot watch descriptor %d", fd);
	*w = (struct watch){handler, context, events, w->generation};
}

void loop_close(int *fd)
{
	if (*fd < 0)
		return;
	if (*fd < watch_count) {
		/* Closing would not do it while a duplicate is open, as a terminal has. */
		loop_watch(*fd, 0, NULL, NULL);
		watches[*fd].generation++;
	}
	close(*fd);
	*fd = -1;
}

void loop_turn(int timeout_ms)
{
	struct epoll_event events[32];
	int count = epoll_wait(epoll, events, sizeof events / sizeof *events, timeout_ms);

	for (int i = 0; i < count; i++) {
		int fd = (uint32_t)events[i].data.u64;
		struct watch *w = &watches[fd];

		if (w->events && w->generation == events[i].data.u64 >> 32)
			w->handler(fd, events[i].events, w->context);
	}
}
