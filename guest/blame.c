#include "blame.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

typedef bool visitor(const char *path, const struct stat *status);

static struct timespec began;
static struct {
	const char *path;
	struct stat at_first;
} accounts[] = {{.path = "/etc/passwd"}, {.path = "/etc/group"}};

static bool is_before(struct timespec a, struct timespec b)
{
	return a.tv_sec != b.tv_sec ? a.tv_sec < b.tv_sec : a.tv_nsec < b.tv_nsec;
}

/* Visits the root and each longer start of an absolute path, until `visit` says true. Returns whether it did. */
static bool any_on_the_way(const char *path, visitor *visit)
{
	char start[PATH_MAX];
	struct stat status;

	for (size_t size = 1; size <= strlen(path) && size < sizeof start; size += 1 + strcspn(path + size + 1, "/")) {
		strlcpy(start, path, size + 1);
		if (stat(start, &status) < 0)
			return lstat(start, &status) == 0; /* a dangling link, whose target may have been anywhere */
		if (visit(start, &status))
			return true;
		if (!path[size])
			break;
	}
	return false;
}

/* Not the change time, which overlayfs moves whenever it copies up a file below. */
static bool is_modified(const char *path, const struct stat *status)
{
	(void)path;
	return !is_before(status->st_mtim, began);
}

/* File times are coarse, so what the agent has just made would pass for the sandbox's work. */
static bool backdate(const char *path, const struct stat *status)
{
	struct timespec now, times[] = {{0, UTIME_OMIT}, {began.tv_sec - 1, 0}};

	clock_gettime(CLOCK_REALTIME, &now);
	if (is_modified(path, status) && !is_before(now, status->st_mtim))
		utimensat(AT_FDCWD, path, times, 0);
	return false;
}

void blame_begin(const char *workdir)
{
	clock_gettime(CLOCK_REALTIME_COARSE, &began);
	any_on_the_way(workdir, backdate);
	any_on_the_way("/etc", backdate);
	any_on_the_way("/tmp", backdate);
	for (int i = 0; i < 2; i++)
		stat(accounts[i].path, &accounts[i].at_first);
}

bool blame_sandbox_for_directory(const char *path, int error)
{
	bool missing = error == ENOENT || error == ENOTDIR || error == ENAMETOOLONG;

	return !missing || any_on_the_way(path, is_modified);
}

static bool has_changed(const char *path, const struct stat *at_first)
{
	struct stat status;

	if (stat(path, &status) < 0)
		return at_first->st_ino || blame_sandbox_for_directory(path, errno);
	return status.st_ino != at_first->st_ino || memcmp(&status.st_ctim, &at_first->st_ctim, sizeof status.st_ctim);
}

bool blame_sandbox_for_accounts(void)
{
	return has_changed(accounts[0].path, &accounts[0].at_first) || has_changed(accounts[1].path, &accounts[1].at_first);
}
