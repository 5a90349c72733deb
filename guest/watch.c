/* Tells of changes in a folder. It writes CAUGHT_UP at its start and for each byte of stdin, and ends with stdin. */
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "entries.h"
#include "fatal.h"
#include "files.h"

#define EVENTS (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF)
/* inotify counts from one. */
#define TOP 1

static int inotify;
static bool is_recursive;
/* The path of each watch. */
static char **folders;
static int folder_count;
/* The last rename of a draft, which is how the agent ends a write. */
static uint32_t draft_cookie;
static bool draft_replaces;

static int add_tree(char *path, int is_new);

static int add_folder(char *path, uint32_t flags, bool is_new)
{
	int watch = inotify_add_watch(inotify, path, EVENTS | IN_ONLYDIR | IN_EXCL_UNLINK | flags);

	if (watch < 0)
		return errno;
	for (; folder_count <= watch; folders[folder_count++] = NULL)
		if (!(folder_count & (folder_count - 1)))
			folders = must_realloc(folders, (2 * folder_count + 1) * sizeof *folders);
	folders[watch] = strcpy(must_realloc(folders[watch], strlen(path) + 1), path);
	return is_recursive ? each_in_folder(path, add_tree, is_new) : 0;
}

static int add_if_folder(char *path, bool is_new)
{
	int error = add_folder(path, IN_DONT_FOLLOW, is_new);

	return error == ENOENT || error == ENOTDIR ? 0 : error;
}

static bool is_draft(const char *name)
{
	return !strncmp(name, DRAFT_PREFIX, strlen(DRAFT_PREFIX));
}

/* A new folder may have been filled before its watch began. */
static int add_tree(char *path, int is_new)
{
	struct stat status;

	if (is_new && !is_draft(strrchr(path, '/') + 1) && S_ISREG(put_record(CREATED, path, true)) &&
	    lstat(path, &status) == 0 && status.st_size)
		put_record(WRITTEN, path, true);
	return add_if_folder(path, is_new);
}

static void forget_tree(const char *path)
{
	size_t length = strlen(path);

	for (int watch = TOP + 1; watch < folder_count; watch++) {
		if (folders[watch] && !strncmp(folders[watch], path, length) && strchr("/", folders[watch][length])) {
			inotify_rm_watch(inotify, watch);
			free(folders[watch]);
			folders[watch] = NULL;
		}
	}
}

static int tell(const struct inotify_event *event)
{
	uint32_t mask = event->mask;
	char path[PATH_MAX];

	if (mask & IN_Q_OVERFLOW)
		return EOVERFLOW;
	/* Of a folder below the top, its parent tells. */
	if (!folders[event->wd] || (!event->len && event->wd != TOP))
		return 0;
	if (event->len && is_draft(event->name)) {
		if (mask & IN_MOVED_FROM) {
			draft_cookie = event->cookie;
			draft_replaces = strchr(event->name, DRAFT_REPLACES);
		}
		return 0;
	}
	const char *folder = folders[event->wd], *name = event->len ? event->name : "";

	if (snprintf(path, sizeof path, "%s%s%s", folder, *name && folder[1] ? "/" : "", name) >= PATH_MAX)
		return ENAMETOOLONG;
	bool written = mask & IN_MOVED_TO && event->cookie == draft_cookie;

	if (mask & (IN_CREATE | IN_MOVED_TO) && !(written && draft_replaces))
		put_record(CREATED, path, true);
	if (mask & IN_ATTRIB || written)
		put_record(ATTRIBUTES_CHANGED, path, true);
	if (mask & IN_MODIFY || written)
		put_record(WRITTEN, path, true);
	if (mask & (IN_DELETE | IN_DELETE_SELF))
		put_record(REMOVED, path, false);
	if (mask & (IN_MOVED_FROM | IN_MOVE_SELF))
		put_record(RENAMED, path, false);
	if (!is_recursive || !(mask & IN_ISDIR))
		return 0;
	if (mask & IN_MOVED_FROM)
		forget_tree(path);
	return mask & (IN_CREATE | IN_MOVED_TO) ? add_if_folder(path, mask & IN_CREATE) : 0;
}

/* Only what is queued by now, so that a busy folder cannot put CAUGHT_UP off for ever. */
static void tell_queued(void)
{
	static _Alignas(struct inotify_event) char events[64 << 10];
	int left = 0, error;

	ioctl(inotify, FIONREAD, &left);
	for (ssize_t size; left > 0 && (size = read(inotify, events, sizeof events)) > 0; left -= size)
		for (struct inotify_event *e = (void *)events; (char *)e < events + size; e = (void *)(e->name + e->len))
			if ((error = tell(e)))
				finish_records(error);
}

void watch_folder(const char *path, bool recursive)
{
	struct pollfd sources[] = {{STDIN_FILENO, POLLIN, 0}, {inotify = inotify_init1(IN_NONBLOCK), POLLIN, 0}};
	char top[PATH_MAX], byte;

	is_recursive = recursive;
	int error = inotify < 0 ? errno : add_folder(strcpy(top, path), 0, false);

	if (error)
		finish_records(error);
	put_record(CAUGHT_UP, "", false);
	while (fflush(stdout) == 0 && poll(sources, 2, -1) > 0) {
		if (sources[0].revents && read(STDIN_FILENO, &byte, 1) != 1)
			break;
		tell_queued();
		if (sources[0].revents)
			put_record(CAUGHT_UP, "", false);
	}
	finish_records(0);
}
