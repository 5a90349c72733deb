/* The overlay's writable folder tells which names have changed. All else is read from the merged tree,
 * so that the layer holds just what the sandbox sees.
 */
#include "changes.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <tar.h>
#include <unistd.h>

#include "etc.h"
#include "fatal.h"
#include "overlay.h"
#include "pax.h"

#define XATTR_MAX (64 << 10)
#define FOLDER (O_RDONLY | O_DIRECTORY | O_NOFOLLOW)

struct inode {
	dev_t device;
	ino_t number;
	char path[];
};

struct folder {
	int merged;
	int upper; /* -1 if the folder is written whole */
	bool has_lower;
};

/* Of the entry in hand, with no leading slash. */
static char path[PATH_MAX + sizeof WHITEOUT];
static void *first_links, *marked_by_host;

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

static int compare_inodes(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct inode));
}

/* Gives the inode as it was first remembered. */
static const struct inode *remember(void **set, dev_t device, ino_t number)
{
	struct inode *inode = must_realloc(NULL, sizeof *inode + strlen(path) + 1), **found;

	*inode = (struct inode){device, number};
	strcpy(inode->path, path);
	if (!(found = tsearch(inode, set, compare_inodes)))
		fatal("cannot remember /%s", path);
	if (*found != inode)
		free(inode);
	return *found;
}

static void read_marks(void)
{
	for (uint64_t number; fread(&number, sizeof number, 1, stdin);)
		remember(&marked_by_host, 0, number);
}

/* An opaque folder hides what the layers have at its path. So does one that was renamed to there. */
static bool hides_lower(int upper)
{
	static const char *const marks[] = {"trusted.overlay.opaque", "trusted.overlay.redirect", "user.overlay.opaque"};
	struct stat status;

	for (size_t i = 0; i < sizeof marks / sizeof *marks; i++)
		if (fgetxattr(upper, marks[i], NULL, 0) >= 0)
			return true;
	if (fstat(upper, &status) < 0)
		fatal("cannot examine /%s", path);
	return tfind(&(struct inode){0, status.st_ino}, &marked_by_host, compare_inodes);
}

static void add_xattrs(const char *name)
{
	static char keys[XATTR_MAX], value[XATTR_MAX];
	ssize_t total = llistxattr(name, keys, sizeof keys);

	if (total < 0 && errno != ENOTSUP && errno != ENOENT)
		fatal("cannot list the attributes of /%s", path);
	for (char *key = keys; key - keys < total; key += strlen(key) + 1) {
		/* A label is the host's own. */
		if (starts_with(key, "trusted.overlay.") || starts_with(key, "user.overlay.") ||
		    !strcmp(key, "security.selinux"))
			continue;
		ssize_t size = lgetxattr(name, key, value, sizeof value);

		if (size < 0)
			fatal("cannot read the attribute %s of /%s", key, path);
		errno = EINVAL;
		if (strchr(key, '='))
			fatal("a layer cannot hold the attribute %s of /%s", key, path);
		pax_xattr(key, value, size);
	}
}

static void write_whiteout(char *place, const char *name)
{
	strcpy(stpcpy(place, WHITEOUT), name);
	pax_entry(path, REGTYPE, &(struct stat){0}, "");
}

static void write_children(const struct folder *folder);

static void write_folder(const struct folder *parent, const char *name, const struct stat *status)
{
	/* overlayfs does not count the links of a folder that it merges. */
	struct folder folder = {openat(parent->merged, name, FOLDER), -1, status->st_nlink == 1};

	if (folder.merged < 0 || (parent->upper >= 0 && (folder.upper = openat(parent->upper, name, FOLDER)) < 0))
		fatal("cannot open /%s", path);
	char *place = stpcpy(strchr(path, 0), "/");

	pax_entry(path, DIRTYPE, status, "");
	if (folder.upper >= 0 && hides_lower(folder.upper)) {
		close(folder.upper);
		folder = (struct folder){folder.merged, -1, false};
		write_whiteout(place, OPAQUE);
		*place = 0;
	}
	write_children(&folder);
	close(folder.merged);
	close(folder.upper);
}

static void write_regular(const char *name)
{
	int fd = open(name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
	struct stat status;

	if (fd < 0 || fstat(fd, &status) < 0)
		fatal("cannot open /%s", path);
	pax_entry(path, REGTYPE, &status, "");
	pax_content(path, fd, status.st_size);
	close(fd);
}

static void write_symlink(const char *name, const struct stat *status)
{
	static char target[PATH_MAX + 1];
	ssize_t size = readlink(name, target, PATH_MAX);

	if (size < 0)
		fatal("cannot read the link /%s", path);
	target[size] = 0;
	pax_entry(path, SYMTYPE, status, target);
}

/* `name` is in the working directory. */
static void write_entry(const struct folder *parent, const char *name, const struct stat *status)
{
	mode_t mode = status->st_mode;

	errno = EINVAL;
	if (starts_with(name, WHITEOUT))
		fatal("a layer cannot hold /%s, whose name stands for a deleted file", path);
	if (!S_ISDIR(mode) && status->st_nlink > 1) {
		const char *first = remember(&first_links, status->st_dev, status->st_ino)->path;

		if (strcmp(first, path)) {
			pax_entry(path, LNKTYPE, status, first);
			return;
		}
	}
	add_xattrs(name);
	if (S_ISDIR(mode))
		write_folder(parent, name, status);
	else if (S_ISREG(mode))
		write_regular(name);
	else if (S_ISLNK(mode))
		write_symlink(name, status);
	else
		pax_entry(path, S_ISFIFO(mode) ? FIFOTYPE : S_ISCHR(mode) ? CHRTYPE : BLKTYPE, status, "");
}

static bool is_mount_point(void)
{
	return !strcmp(path, "dev") || !strcmp(path, "proc") || !strcmp(path, "sys");
}

static void write_child(const struct folder *folder, char *place, const char *name)
{
	struct stat status;

	errno = ENAMETOOLONG;
	if (place - path + strlen(name) >= PATH_MAX - 1)
		fatal("a layer cannot hold /%.200s...", path);
	strcpy(place, name);
	if (fchdir(folder->merged) < 0)
		fatal("cannot reach /%s", path);
	bool exists = lstat(name, &status) == 0;

	if (!exists && errno != ENOENT)
		fatal("cannot examine /%s", path);
	/* No layer holds a socket, but one may have taken a file's place. */
	if (!exists || S_ISSOCK(status.st_mode)) {
		if (folder->has_lower)
			write_whiteout(place, name);
	} else if (folder->upper < 0 || !(is_mount_point() || etc_is_ours(path, &status))) {
		write_entry(folder, name, &status);
	}
}

static int is_child(const struct dirent *entry)
{
	return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

static void write_children(const struct folder *folder)
{
	char *place = strchr(path, 0);
	struct dirent **children;
	int count;

	if (fchdir(folder->upper < 0 ? folder->merged : folder->upper) < 0 ||
	    (count = scandir(".", &children, is_child, alphasort)) < 0)
		fatal("cannot list /%s", path);
	for (int i = 0; i < count; i++) {
		write_child(folder, place, children[i]->d_name);
		free(children[i]);
	}
	free(children);
}

void write_changes(void)
{
	read_marks();
	write_children(&(struct folder){LENT_MERGED, LENT_UPPER, true});
	pax_end();
}
