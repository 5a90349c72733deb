#include "fs.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fatal.h"

#define MAX_TEXT (4 << 20)

bool write_all(int fd, const char *data, size_t size)
{
	while (size) {
		ssize_t written = write(fd, data, size);

		if (written <= 0)
			return false;
		data += written;
		size -= written;
	}
	return true;
}

bool write_text(int directory, const char *path, const char *text)
{
	int fd = openat(directory, path, O_WRONLY | O_CLOEXEC);

	if (fd < 0)
		return false;
	bool written = write_all(fd, text, strlen(text));

	close(fd);
	return written;
}

char *read_text(const char *path)
{
	int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	struct stat status;
	char *text = NULL;

	if (fd < 0)
		return NULL;
	if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_size <= MAX_TEXT) {
		text = must_realloc(NULL, status.st_size + 1);
		ssize_t size = read(fd, text, status.st_size);

		text[MAX(size, 0)] = 0;
	} else {
		errno = EINVAL;
	}
	close(fd);
	return text;
}

void read_start(int fd, char *text, size_t capacity)
{
	ssize_t size = pread(fd, text, capacity - 1, 0);

	text[MAX(size, 0)] = 0;
}

uint64_t number_after(const char *text, const char *key)
{
	const char *found = strstr(text, key);

	return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

bool make_parents(const char *path, uid_t uid, gid_t gid)
{
	char parent[PATH_MAX];

	if (strlcpy(parent, path, sizeof parent) >= sizeof parent) {
		errno = ENAMETOOLONG;
		return false;
	}
	for (char *slash = parent; *slash && (slash = strchr(slash + 1, '/'));) {
		*slash = 0;
		if (mkdir(parent, 0755) < 0) {
			if (errno != EEXIST)
				return false;
		} else if ((uid || gid) && chown(parent, uid, gid) < 0) {
			return false;
		}
		*slash = '/';
	}
	return true;
}

bool make_shared_directory(const char *path, mode_t mode)
{
	struct stat status;

	if (stat(path, &status) == 0) {
		errno = ENOTDIR;
		return S_ISDIR(status.st_mode);
	}
	/* After a trailing slash, the directory itself was one of the parents. */
	return make_parents(path, 0, 0) && (mkdir(path, mode) == 0 || errno == EEXIST) &&
	       chmod(path, mode) == 0;
}

void must_mount(const char *source, const char *target, const char *type, unsigned long flags,
		const char *options)
{
	mkdir(target, 0755);
	if (mount(source, target, type, flags, options) < 0)
		fatal("cannot mount %s on %s", source, target);
}
