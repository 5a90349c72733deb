#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <tar.h>
#include <unistd.h>

#include "archives.h"
#include "changes.h"
#include "entries.h"
#include "fatal.h"
#include "fs.h"
#include "pax.h"
#include "user.h"

#define MAX_RECORDS (1 << 20)
#define XATTR "SCHILY.xattr."
#define NUMBER(field) number(field, sizeof field)

struct entry {
	char type, name[PATH_MAX], link[PATH_MAX];
	int64_t size, uid, gid;
	mode_t mode;
	dev_t device;
	struct timespec time;
	/* The pax records before it. */
	char *records;
	size_t records_size;
};

/* Making an entry changes its folder's time, so folders get theirs at the end. */
struct folder {
	struct folder *next;
	struct timespec time;
	char name[];
};

static struct folder *folders;
/* Root, unless the caller names one. */
static struct user owner;
static bool keeps_owners, is_layer;

static _Noreturn void refuse(const char *why, const char *name)
{
	dprintf(STDERR_FILENO, "%s%.512s\n", why, name);
	exit(EXIT_BAD_ARCHIVE);
}

static void take(void *bytes, size_t size)
{
	if (size && fread(bytes, size, 1, stdin) != 1)
		refuse("the archive is cut short", "");
}

static void take_contents(const struct entry *e, int fd)
{
	static char data[1 << 16];

	for (int64_t left = e->size, size; left; left -= size) {
		take(data, size = MIN(left, (int64_t)sizeof data));
		if (!write_all(fd, data, size))
			fatal("cannot write %s", e->name);
	}
	take(data, -(uint64_t)e->size % sizeof(struct ustar));
}

static char *take_text(int64_t size)
{
	if (size < 0 || size > MAX_RECORDS)
		refuse("the archive has a header of over 1 MiB", "");
	char *text = must_realloc(NULL, size + sizeof(struct ustar));

	take(text, roundup(size, sizeof(struct ustar)));
	text[size] = 0;
	return text;
}

/* Octal, or GNU's big-endian binary. */
static int64_t number(const char *field, size_t width)
{
	char text[16] = {0};
	uint64_t value = field[0] & 0x40 ? -1 : 0;

	if (!(field[0] & 0x80))
		return strtoll(memcpy(text, field, width), NULL, 8);
	for (size_t i = 1; i < width; i++)
		value = value << 8 | (unsigned char)field[i];
	return value;
}

static void set_name(char *name, const char *text)
{
	if (strlcpy(name, text, PATH_MAX) >= PATH_MAX)
		refuse("the archive has too long a name: ", text);
}

static void each_record(struct entry *e, void (*use)(struct entry *, const char *, const char *, size_t))
{
	for (size_t at = 0, size; at < e->records_size; at += size) {
		char *start = e->records + at, *key, *equals;

		size = strtoul(start, &key, 10);
		if (size > e->records_size - at || *key != ' ' || key >= start + size ||
		    !(equals = memchr(key, '=', start + size - 1 - key)))
			refuse("the archive has a damaged header at ", e->name);
		*equals = start[size - 1] = 0;
		use(e, key + 1, equals + 1, start + size - 2 - equals);
		*equals = '=';
	}
}

static void use_field(struct entry *e, const char *key, const char *value, size_t size)
{
	char *rest;
	int64_t whole = strtoll(value, &rest, 10);

	if (!strncmp(key, "GNU.sparse.", 11))
		e->type = 'S';
	else if (!size)
		return;
	else if (!strcmp(key, "path"))
		set_name(e->name, value);
	else if (!strcmp(key, "linkpath"))
		set_name(e->link, value);
	else if (!strcmp(key, "size"))
		e->size = whole;
	else if (!strcmp(key, "uid"))
		e->uid = whole;
	else if (!strcmp(key, "gid"))
		e->gid = whole;
	else if (!strcmp(key, "mtime")) {
		e->time = (struct timespec){whole, 0};
		for (int unit = 100000000; unit && *rest && *++rest >= '0' && *rest <= '9'; unit /= 10)
			e->time.tv_nsec += unit * (*rest - '0');
		if (*value == '-' && e->time.tv_nsec)
			e->time = (struct timespec){whole - 1, 1000000000 - e->time.tv_nsec};
	}
}

/* As under Docker, one that the file system does not take is left out. */
static void use_attribute(struct entry *e, const char *key, const char *value, size_t size)
{
	if (!strncmp(key, XATTR, strlen(XATTR)))
		lsetxattr(e->name, key + strlen(XATTR), value, size, 0);
}

static bool take_header(struct ustar *h)
{
	size_t size = fread(h, 1, sizeof *h, stdin);

	if (!size || (size == sizeof *h && !memcmp(h, &(struct ustar){0}, sizeof *h)))
		return false;
	if (size < sizeof *h || NUMBER(h->checksum) != pax_checksum(h))
		refuse("it is not a tar archive, or is damaged", "");
	return true;
}

static bool take_entry(struct entry *e)
{
	struct ustar h;

	*e->name = *e->link = e->records_size = 0;
	for (;;) {
		if (!take_header(&h))
			return false;
		if (!h.type || !strchr("xgLK", h.type))
			break;
		char *text = take_text(NUMBER(h.size));

		if (h.type == 'x') {
			free(e->records);
			e->records = text;
			e->records_size = NUMBER(h.size);
			continue;
		}
		if (h.type != 'g')
			set_name(h.type == 'L' ? e->name : e->link, text);
		free(text);
	}
	/* In GNU's format, the prefix's bytes hold other things. */
	if (!*e->name)
		sprintf(e->name, "%.155s/%.100s", memcmp(h.magic, TMAGIC, TMAGLEN) ? "" : h.prefix, h.name);
	if (!*e->link)
		sprintf(e->link, "%.100s", h.link);
	e->type = h.type && h.type != CONTTYPE ? h.type : REGTYPE;
	e->size = NUMBER(h.size);
	e->uid = NUMBER(h.uid);
	e->gid = NUMBER(h.gid);
	e->mode = NUMBER(h.mode) & 07777;
	e->device = makedev(NUMBER(h.major), NUMBER(h.minor));
	e->time = (struct timespec){NUMBER(h.mtime), 0};
	each_record(e, use_field);
	if (e->size < 0)
		refuse("the archive has a damaged header at ", e->name);
	if (!h.type && e->name[strlen(e->name) - 1] == '/')
		e->type = DIRTYPE;
	return true;
}

/* Makes it relative, with no ".", ".." or spare slash. The top folder is then the empty name. */
static void clean(char *name)
{
	char copy[PATH_MAX], *rest = strcpy(copy, name), *end = name;

	for (char *part; (part = strsep(&rest, "/"));) {
		if (!strcmp(part, "..")) {
			if (end == name)
				refuse("the archive has a name outside its folder: ../", rest ?: "");
			end = memrchr(name, '/', end - name) ?: name;
		} else if (*part && strcmp(part, ".")) {
			end = stpcpy(end > name ? stpcpy(end, "/") : end, part);
		}
	}
	*end = 0;
}

static int remove_at(char *path, int unused)
{
	(void)unused;
	return remove_tree(AT_FDCWD, path);
}

/* Says whether the entry was a whiteout. */
static bool take_whiteout(struct entry *e)
{
	char path[PATH_MAX + 2], *name = strrchr(strcat(strcpy(path, "./"), e->name), '/') + 1;

	if (!is_layer || strncmp(name, WHITEOUT, strlen(WHITEOUT)))
		return false;
	memmove(name, name + strlen(WHITEOUT), strlen(name) - strlen(WHITEOUT) + 1);
	bool opaque = !strcmp(name, OPAQUE);

	name[-1] = opaque ? 0 : '/';
	if ((errno = opaque ? each_in_folder(path, remove_at, 0) : remove_tree(AT_FDCWD, path)))
		fatal("cannot remove %s", path);
	return true;
}

static void make_room(const struct entry *e, bool strict)
{
	struct stat old;

	if (lstat(e->name, &old) < 0) {
		if (!make_parents(e->name, owner.uid, owner.gid))
			fatal("cannot make the folder of %s", e->name);
	} else if (strict && S_ISDIR(old.st_mode) != (e->type == DIRTYPE)) {
		refuse(e->type == DIRTYPE ? "cannot overwrite a file with the directory " :
					"cannot overwrite a directory with the file ", e->name);
	} else if (!(S_ISDIR(old.st_mode) && e->type == DIRTYPE)) {
		if ((errno = remove_tree(AT_FDCWD, e->name)))
			fatal("cannot replace %s", e->name);
	}
}

static bool make(struct entry *e)
{
	int fd;

	switch (e->type) {
	case REGTYPE:
		if ((fd = open(e->name, O_WRONLY | O_CREAT | O_EXCL, 0600)) < 0)
			return false;
		take_contents(e, fd);
		return close(fd) == 0;
	case LNKTYPE:
		clean(e->link);
		return link(e->link, e->name) == 0;
	case SYMTYPE:
		return symlink(e->link, e->name) == 0;
	case DIRTYPE:
		return mkdir(e->name, 0700) == 0 || errno == EEXIST;
	case FIFOTYPE:
		return mkfifo(e->name, 0600) == 0;
	default:
		return mknod(e->name, e->type == CHRTYPE ? S_IFCHR : S_IFBLK, e->device) == 0;
	}
}

static void set_time(const char *name, struct timespec time)
{
	utimensat(AT_FDCWD, name, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW);
}

/* A layer has all of a folder's attributes, so what the one below had must go. */
static void clear_attributes(const char *name)
{
	static char keys[64 << 10];
	ssize_t total = llistxattr(name, keys, sizeof keys);

	for (char *key = keys; key - keys < total; key += strlen(key) + 1)
		lremovexattr(name, key);
}

static void describe(struct entry *e)
{
	/* EINVAL is an id that a bubblewrap sandbox does not have. The file then stays root's. */
	if (lchown(e->name, keeps_owners ? e->uid : owner.uid, keeps_owners ? e->gid : owner.gid) < 0 &&
	    errno != EINVAL)
		fatal("cannot set the owner of %s", e->name);
	if (e->type != SYMTYPE && chmod(e->name, e->mode) < 0)
		fatal("cannot set the mode of %s", e->name);
	if (is_layer && e->type == DIRTYPE)
		clear_attributes(e->name);
	each_record(e, use_attribute);
	set_time(e->name, e->time);
	if (e->type == DIRTYPE) {
		struct folder *folder = must_realloc(NULL, sizeof *folder + strlen(e->name) + 1);

		folder->next = folders;
		folder->time = e->time;
		strcpy(folder->name, e->name);
		folders = folder;
	}
}

void unpack(const char *folder, const char *owner_name, bool make_folder, bool strict)
{
	static struct entry e;

	if (!(keeps_owners = !*owner_name))
		user_find(owner_name, &owner);
	if (owner.verdict.refusal)
		refuse("the sandbox has no such user or group: ", owner_name);
	snprintf(e.name, sizeof e.name, "%s/", folder);
	if (make_folder && !make_parents(e.name, owner.uid, owner.gid))
		fatal("cannot make %s", folder);
	if (chdir(folder) < 0) {
		if (errno == ENOENT)
			exit(EXIT_NO_FILE);
		fatal("cannot enter %s", folder);
	}
	while (take_entry(&e)) {
		clean(e.name);
		if (e.type < REGTYPE || e.type > FIFOTYPE)
			refuse("the archive has a sparse file, or an unknown kind of entry: ", e.name);
		if ((!*e.name && e.type == DIRTYPE) || take_whiteout(&e))
			continue;
		make_room(&e, strict);
		if (!make(&e))
			fatal("cannot make %s", e.name);
		if (e.type != LNKTYPE)
			describe(&e);
	}
	for (; folders; folders = folders->next)
		set_time(folders->name, folders->time);
}

void apply_layer(void)
{
	is_layer = true;
	unpack("/", "", false, false);
	/* A socket that is closed with bytes unread would lose the answer. */
	while (getchar() != EOF)
		;
	puts("done");
}
