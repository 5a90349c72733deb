#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <tar.h>
#include <unistd.h>

#include "archives.h"
#include "fatal.h"
#include "pax.h"

#define CAPABILITY "security.capability"

struct linked {
	dev_t device;
	ino_t inode;
	char name[];
};

static char path[PATH_MAX], name[PATH_MAX];

static void put_header(const struct stat *status, char type, const char *link)
{
	char value[256];
	struct stat whole = *status;
	ssize_t size = lgetxattr(path, CAPABILITY, value, sizeof value);

	if (size > 0)
		pax_xattr(CAPABILITY, value, size);
	/* A fraction of a second would give every entry a second header. */
	whole.st_mtim.tv_nsec = 0;
	pax_entry(name, type, &whole, link);
}

static int by_inode(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct linked));
}

/* The name under which the archive has this file already, or NULL. */
static const char *earlier_name(const struct stat *status)
{
	static void *seen;

	if (status->st_nlink < 2)
		return NULL;
	struct linked *file = must_realloc(NULL, sizeof *file + strlen(name) + 1);

	file->device = status->st_dev;
	file->inode = status->st_ino;
	strcpy(file->name, name);
	struct linked **found = tsearch(file, &seen, by_inode);

	if (!found)
		fatal("cannot remember %s", path);
	if (*found == file)
		return NULL;
	free(file);
	return (*found)->name;
}

static void put_file(const struct stat *status)
{
	const char *earlier = earlier_name(status);

	put_header(status, earlier ? LNKTYPE : REGTYPE, earlier ?: "");
	if (earlier || !status->st_size)
		return;
	int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW);

	if (fd < 0)
		fatal("cannot read %s", path);
	pax_content(name, fd, status->st_size);
	close(fd);
}

static void put_link(const struct stat *status)
{
	static char target[PATH_MAX + 1];
	ssize_t size = readlink(path, target, PATH_MAX);

	if (size < 0)
		fatal("cannot read %s", path);
	target[size] = 0;
	put_header(status, SYMTYPE, target);
}

static void extend(char *text, size_t at, const char *part)
{
	errno = ENAMETOOLONG;
	if (snprintf(text + at, PATH_MAX - at, "/%s", part) >= (int)(PATH_MAX - at))
		fatal("cannot read %s", path);
}

static void put_entry(const struct stat *status, dev_t device);

static void put_folder(const struct stat *status, dev_t device)
{
	size_t path_end = strlen(path), name_end = strlen(name);
	struct dirent **entries = NULL;
	struct stat inner;

	extend(name, name_end, "");
	put_header(status, DIRTYPE, "");
	/* What is mounted below, such as /proc, is not among the sandbox's files. */
	int count = status->st_dev == device ? scandir(path, &entries, NULL, alphasort) : 0;

	if (count < 0 && errno != ENOENT)
		fatal("cannot read %s", path);
	for (int i = 0; i < count; free(entries[i++])) {
		if (!strcmp(entries[i]->d_name, ".") || !strcmp(entries[i]->d_name, ".."))
			continue;
		extend(path, path_end, entries[i]->d_name);
		extend(name, name_end, entries[i]->d_name);
		if (lstat(path, &inner) == 0)
			put_entry(&inner, device);
		else if (errno != ENOENT)
			fatal("cannot read %s", path);
	}
	free(entries);
}

static void put_entry(const struct stat *status, dev_t device)
{
	mode_t mode = status->st_mode;

	if (S_ISDIR(mode))
		put_folder(status, device);
	else if (S_ISREG(mode))
		put_file(status);
	else if (S_ISLNK(mode))
		put_link(status);
	else if (!S_ISSOCK(mode))
		put_header(status, S_ISCHR(mode) ? CHRTYPE : S_ISBLK(mode) ? BLKTYPE : FIFOTYPE, "");
}

void pack(const char *top, const char *top_name)
{
	struct stat status;

	if (lstat(top, &status) < 0) {
		if (errno == ENOENT || errno == ENOTDIR)
			exit(EXIT_NO_FILE);
		fatal("cannot read %s", top);
	}
	strlcpy(path, top, sizeof path);
	strlcpy(name, top_name, sizeof name);
	put_entry(&status, status.st_dev);
	pax_end();
}
