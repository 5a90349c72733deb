/* A command's standard input: bytes on their way into a pipe. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "buffer.h"

struct input {
	int fd; /* -1 once either side has closed it */
	bool ending;
	bool promised; /* a whole piece that is not the last says that the host has more */
	uint64_t received;
	struct buffer backlog;
};

/* Adds what lies at `offset` of the stream, leaving out the part that came before. */
void input_feed(struct input *in, uint64_t offset, const char *data, size_t size, bool last);
void input_close(struct input *in);
