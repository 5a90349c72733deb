/* The event loop: descriptors and what to call when they are ready. */
#pragma once
#include <stdint.h>
#include <sys/epoll.h>

typedef void loop_handler(int fd, uint32_t events, void *context);

void loop_init(void);
/* On the monotonic clock. */
uint64_t loop_now_ns(void);
/* Starts or changes a watch. With no events, the descriptor is ignored until the next call. */
void loop_watch(int fd, uint32_t events, loop_handler *handler, void *context);
/* Closes a descriptor, watched or not, and sets it to -1. */
void loop_close(int *fd);
/* Sleeps for at most `timeout_ms` (-1 is for ever) and calls the handlers. */
void loop_turn(int timeout_ms);
