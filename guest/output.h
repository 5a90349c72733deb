/* One output stream of a command: a pipe, read into a head and a ring that holds the tail. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "buffer.h"

struct output {
	int fd; /* -1 once all that will be kept has been read */
	bool lossless;
	bool terminal; /* it is read in small pieces, and ends with EIO */
	char *data;
	size_t allocated, head, ring;
	uint64_t total; /* bytes read so far */
	uint64_t acknowledged; /* a lossless stream overwrites nothing from here on */
	uint64_t limit; /* where the stream ends; known once the leader has exited */
	char small[1024]; /* most output fits, and then costs no allocation */
};

/* Takes over the pipe's read end; -1 makes a stream that has ended. */
void output_open(struct output *o, int fd, size_t max_output, bool lossless);
/* Ends the stream after what the pipe holds now. Later writes to the pipe are discarded. */
void output_finish(struct output *o);
/* Frees the stream, and discards whatever is still written to the pipe. */
void output_abandon(struct output *o);
void output_acknowledge(struct output *o, uint64_t offset);
/* Moves `offset` to the next byte that was kept, and says how many follow it without a gap. */
size_t output_span(const struct output *o, uint64_t *offset);
void output_copy(const struct output *o, uint64_t offset, size_t size, struct buffer *to);
