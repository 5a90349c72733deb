#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "blame.h"
#include "etc.h"
#include "fatal.h"
#include "fs.h"
#include "user.h"

enum { FIRST = 1, LAST = 2 };
#define KEEP_MODE UINT32_MAX
#define MAX_SYMLINKS 40

struct transfer {
	struct transfer *next;
	uint64_t handle;
	int fd;
	struct verdict verdict; /* a write's first failure answers all its later pieces */
	char *target, *draft; /* a write fills the draft and renames it */
	mode_t mode;
};

static struct transfer *transfers;

static struct verdict failed(int error)
{
	return (struct verdict){FILE_FAILED, error};
}

static struct verdict require_regular(mode_t mode)
{
	if (S_ISDIR(mode))
		return failed(EISDIR);
	return (struct verdict){S_ISREG(mode) ? ACCEPTED : NOT_REGULAR, 0};
}

static struct transfer **find(uint64_t handle)
{
	struct transfer **link = &transfers;

	while (*link && (*link)->handle != handle)
		link = &(*link)->next;
	return link;
}

static struct transfer *create(uint64_t handle, int fd)
{
	struct transfer *t = must_realloc(NULL, sizeof *t);

	*t = (struct transfer){.next = transfers, .handle = handle, .fd = fd};
	return transfers = t;
}

static void stop(struct transfer *t)
{
	if (t->fd >= 0) {
		close(t->fd);
		if (t->draft)
			unlink(t->draft);
	}
	free(t->draft);
	free(t->target);
	t->draft = t->target = NULL;
	t->fd = -1;
}

static void destroy(struct transfer **link)
{
	struct transfer *t = *link;

	*link = t->next;
	stop(t);
	free(t);
}

static char *base_name(char *path)
{
	char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

/* Follows links, dangling ones too. Returns an errno; a mode of zero means that nothing is there. */
static int resolve(char path[PATH_MAX], struct stat *status)
{
	char link[PATH_MAX];

	for (int depth = 0; depth < MAX_SYMLINKS; depth++) {
		if (lstat(path, status) < 0) {
			status->st_mode = 0;
			return errno != ENOENT ? errno : *base_name(path) ? 0 : EISDIR;
		}
		if (!S_ISLNK(status->st_mode))
			return 0;
		ssize_t size = readlink(path, link, sizeof link);

		if (size <= 0)
			return size ? errno : ENOENT;
		char *replaced = *link == '/' ? path : base_name(path);

		if (replaced - path + size >= PATH_MAX)
			return ENAMETOOLONG;
		*(char *)mempcpy(replaced, link, size) = 0;
	}
	return ELOOP;
}

static struct verdict begin_write(struct transfer *t, const char *path, const char *owner, uint32_t mode)
{
	const int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
	char target[PATH_MAX];
	struct stat old;
	struct user user = {0};

	if (*owner)
		user_find(owner, &user);
	struct verdict verdict = user.verdict;

	if (verdict.refusal)
		return verdict;
	size_t size = strlcpy(target, path, sizeof target);
	int error = size < sizeof target ? resolve(target, &old) : ENAMETOOLONG;

	if (error)
		return failed(error);
	if (old.st_mode && (verdict = require_regular(old.st_mode)).refusal)
		return verdict;
	if (old.st_mode && !*owner) {
		user.uid = old.st_uid;
		user.gid = old.st_gid;
	}
	t->mode = (mode != KEEP_MODE ? mode : old.st_mode ?: 0644) & 07777;
	t->target = strcpy(must_realloc(NULL, strlen(target) + 1), target);
	t->draft = strcpy(must_realloc(NULL, strlen(target) + sizeof DRAFT_PREFIX + 17), target);
	sprintf(base_name(t->draft), DRAFT_PREFIX "%016lx%c", t->handle, old.st_mode ? DRAFT_REPLACES : 0);
	t->fd = open(t->draft, flags, 0600);
	if (t->fd < 0 && errno == ENOENT && make_parents(target, user.uid, user.gid))
		t->fd = open(t->draft, flags, 0600);
	if (t->fd < 0)
		return failed(errno);
	if ((user.uid || user.gid) && fchown(t->fd, user.uid, user.gid) < 0)
		return errno == EINVAL && !blame_sandbox_for_accounts() ? (struct verdict){CANNOT_BECOME, EINVAL} :
									  failed(errno);
	return verdict;
}

static struct verdict continue_write(struct transfer *t, const char *data, size_t size, bool last)
{
	if (!t->draft)
		return failed(EBADF);
	if (!write_all(t->fd, data, size))
		return failed(errno);
	if (last) {
		/* The mode comes last, because writing and chown both clear set-user-id bits. */
		if (fchmod(t->fd, t->mode) < 0 || rename(t->draft, t->target) < 0)
			return failed(errno);
		etc_note_written(t->target);
		close(t->fd);
		t->fd = -1;
	}
	return (struct verdict){0};
}

void handle_file_write(struct request *r)
{
	uint64_t handle = take_u64(r);
	uint32_t flags = take_u32(r), mode = take_u32(r);
	const char *path = take_string(r), *owner = take_string(r);
	size_t size;
	const char *data = take_rest(r, &size);

	if (refuse_malformed(r))
		return;
	struct transfer *t = *find(handle);

	if (!t && flags & FIRST && !r->repeated) {
		t = create(handle, -1);
		t->verdict = begin_write(t, path, owner, mode);
	}
	if (t && !r->repeated && !t->verdict.refusal)
		t->verdict = continue_write(t, data, size, flags & LAST);
	if (t && t->verdict.refusal)
		stop(t);
	reply_verdict(r->serial, t ? t->verdict : failed(EBADF));
}

/* Replies with `prefix` and a piece that is short only at the end of the file. Returns its size. */
static ssize_t reply_piece(uint64_t serial, int fd, uint64_t offset, const void *prefix, size_t prefix_size)
{
	size_t before = buffer_size(&replies), size = 0;
	ssize_t got = 0;

	reply_begin(serial);
	buffer_append(&replies, prefix, prefix_size);
	char *room = buffer_reserve(&replies, PIECE);

	while (size < PIECE && (got = pread(fd, room + size, PIECE - size, offset + size)) > 0)
		size += got;
	if (got < 0) {
		replies.end = replies.start + before;
		reply_verdict(serial, failed(errno));
		return -1;
	}
	replies.end += size;
	reply_end();
	return size;
}

void handle_file_open(struct request *r)
{
	uint64_t handle = take_u64(r);
	const char *path = take_string(r);
	struct stat status;
	int fd = -1;

	if (refuse_malformed(r))
		return;
	if (*find(handle))
		destroy(find(handle));
	/* Look first: merely opening a device or a FIFO has effects. */
	struct verdict verdict = stat(path, &status) < 0 ? failed(errno) : require_regular(status.st_mode);

	if (!verdict.refusal && (fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)) < 0)
		verdict = failed(errno);
	if (verdict.refusal) {
		reply_verdict(r->serial, verdict);
		return;
	}
	uint64_t facts[] = {status.st_size, status.st_mode & 07777};

	if (reply_piece(r->serial, fd, 0, facts, sizeof facts) == PIECE)
		create(handle, fd);
	else
		close(fd);
}

void handle_file_read(struct request *r)
{
	struct transfer *t = *find(take_u64(r));
	uint64_t offset = take_u64(r);

	if (!refuse_malformed(r))
		reply_piece(r->serial, t ? t->fd : -1, offset, NULL, 0);
}

void handle_file_close(struct request *r)
{
	struct transfer **link = find(take_u64(r));

	if (*link)
		destroy(link);
}

void files_close_all(void)
{
	while (transfers)
		destroy(&transfers);
}
