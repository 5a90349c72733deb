/* Small steps on the file system. Those that return false leave the cause in errno. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

bool write_all(int fd, const char *data, size_t size);
/* Writes a setting to a kernel file. */
bool write_text(int directory, const char *path, const char *text);
/* A small regular file as a string to be freed, or NULL. Never blocks on a FIFO. */
char *read_text(const char *path);
/* As much of a kernel file as fits; an empty string if it cannot be read. */
void read_start(int fd, char *text, size_t capacity);
/* Zero if `key` is not there. */
uint64_t number_after(const char *text, const char *key);
/* Makes the directories that lead to `path`. */
bool make_parents(const char *path, uid_t uid, gid_t gid);
/* Makes the directory if it is missing, and then lets everyone write to it. */
bool make_shared_directory(const char *path, mode_t mode);
/* Makes the mount point if need be. */
void must_mount(const char *source, const char *target, const char *type, unsigned long flags,
		const char *options);
