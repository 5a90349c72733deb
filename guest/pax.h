/* Writes a POSIX (pax) archive to stdout. Any failure ends the process. */
#pragma once
#include <stddef.h>
#include <sys/stat.h>

struct ustar {
	char name[100], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8], type, link[100];
	char magic[6], version[2], user[32], group[32], major[8], minor[8], prefix[155], unused[12];
};

unsigned pax_checksum(const struct ustar *header);
/* For the entry that is written next. `name` must not hold '='. */
void pax_xattr(const char *name, const char *value, size_t size);
/* `type` is from <tar.h>. A regular file's `status->st_size` bytes must follow, by `pax_content`. */
void pax_entry(const char *path, char type, const struct stat *status, const char *link);
void pax_content(const char *path, int fd, off_t size);
void pax_end(void);
