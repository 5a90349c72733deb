#include "pax.h"

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/sysmacros.h>
#include <tar.h>
#include <unistd.h>

#include "buffer.h"
#include "fatal.h"
#include "fs.h"

#define BLOCK 512
#define BATCH (64 << 10)
#define EXTENDED 'x'

static struct buffer output, records;

static void flush(size_t at_least)
{
	if (buffer_size(&output) < at_least)
		return;
	if (!write_all(STDOUT_FILENO, buffer_front(&output), buffer_size(&output)))
		fatal("cannot write the archive");
	output.start = output.end = 0;
}

static void pad(uint64_t size)
{
	static const char zeroes[BLOCK];

	buffer_append(&output, zeroes, -size % BLOCK);
}

/* A record begins with its own length, digits included. */
static void add_record(const char *prefix, const char *key, const char *value, size_t size)
{
	size_t rest = strlen(prefix) + strlen(key) + size + strlen(" =\n"), length = rest;

	while (length != rest + snprintf(NULL, 0, "%zu", length))
		length++;
	records.end += sprintf(buffer_reserve(&records, length), "%zu %s%s=", length, prefix, key);
	buffer_append(&records, value, size);
	buffer_append(&records, "\n", 1);
}

/* Says whether it fits. */
static bool put_octal(char *field, size_t width, uint64_t value)
{
	bool fits = !(value >> 3 * (width - 1));

	snprintf(field, width, "%0*lo", (int)width - 1, fits ? value : 0);
	return fits;
}

static void put_number(char *field, size_t width, const char *key, uint64_t value)
{
	char text[24];

	if (!put_octal(field, width, value))
		add_record("", key, text, sprintf(text, "%lu", value));
}

static void put_text(char *field, size_t width, const char *key, const char *text)
{
	size_t size = strlen(text);

	memcpy(field, text, MIN(size, width));
	if (size > width)
		add_record("", key, text, size);
}

static void put_time(char *field, size_t width, struct timespec time)
{
	bool before_1970 = time.tv_sec < 0;
	uint64_t seconds = before_1970 ? -(uint64_t)(time.tv_sec + !!time.tv_nsec) : (uint64_t)time.tv_sec;
	long fraction = before_1970 && time.tv_nsec ? 1000000000 - time.tv_nsec : time.tv_nsec;
	char text[48];

	if (!put_octal(field, width, time.tv_sec) || fraction)
		add_record("", "mtime", text, sprintf(text, "%s%lu.%09ld", before_1970 ? "-" : "", seconds, fraction));
}

unsigned pax_checksum(const struct ustar *header)
{
	struct ustar blank = *header;
	unsigned sum = 0;

	memset(blank.checksum, ' ', sizeof blank.checksum);
	for (size_t i = 0; i < BLOCK; i++)
		sum += ((unsigned char *)&blank)[i];
	return sum;
}

static void write_header(struct ustar *header)
{
	memcpy(header->magic, TMAGIC, TMAGLEN);
	memcpy(header->version, TVERSION, TVERSLEN);
	memset(header->checksum, ' ', sizeof header->checksum);
	put_octal(header->checksum, sizeof header->checksum - 1, pax_checksum(header));
	buffer_append(&output, header, BLOCK);
}

static void write_records(void)
{
	struct ustar header = {.name = "PaxHeader", .type = EXTENDED};

	put_octal(header.size, sizeof header.size, records.end);
	write_header(&header);
	buffer_append(&output, records.data, records.end);
	pad(records.end);
	records.end = 0;
}

void pax_xattr(const char *name, const char *value, size_t size)
{
	add_record("SCHILY.xattr.", name, value, size);
}

void pax_entry(const char *path, char type, const struct stat *status, const char *link)
{
	struct ustar header = {.type = type};

	put_text(header.name, sizeof header.name, "path", path);
	put_text(header.link, sizeof header.link, "linkpath", link);
	put_octal(header.mode, sizeof header.mode, status->st_mode & 07777);
	put_number(header.uid, sizeof header.uid, "uid", status->st_uid);
	put_number(header.gid, sizeof header.gid, "gid", status->st_gid);
	put_number(header.size, sizeof header.size, "size", type == REGTYPE ? status->st_size : 0);
	put_time(header.mtime, sizeof header.mtime, status->st_mtim);
	put_octal(header.major, sizeof header.major, major(status->st_rdev));
	put_octal(header.minor, sizeof header.minor, minor(status->st_rdev));
	if (records.end)
		write_records();
	write_header(&header);
	flush(BATCH);
}

void pax_content(const char *path, int fd, off_t size)
{
	for (off_t left = size; left;) {
		ssize_t got = read(fd, buffer_reserve(&output, BATCH), MIN(left, BATCH));

		if (!got)
			errno = EBUSY;
		if (got <= 0)
			fatal(got ? "cannot read /%s" : "/%s shrank while it was read", path);
		output.end += got;
		left -= got;
		flush(BATCH);
	}
	pad(size);
}

void pax_end(void)
{
	memset(buffer_reserve(&output, 2 * BLOCK), 0, 2 * BLOCK);
	output.end += 2 * BLOCK;
	flush(0);
}
