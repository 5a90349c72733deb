/* A growing queue of bytes. All zeroes is an empty one. */
#pragma once
#include <stddef.h>

struct buffer {
	char *data;
	size_t start, end, capacity;
};

static inline size_t buffer_size(const struct buffer *b)
{
	return b->end - b->start;
}

static inline char *buffer_front(const struct buffer *b)
{
	return b->data + b->start;
}

/* Makes room for `size` more bytes and returns it. The caller advances `end`. */
char *buffer_reserve(struct buffer *b, size_t size);
void buffer_append(struct buffer *b, const void *data, size_t size);
void buffer_consume(struct buffer *b, size_t size);
void buffer_free(struct buffer *b);
