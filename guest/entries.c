#include "entries.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "buffer.h"
#include "fs.h"
#include "user.h"

#define MAX_ATTRIBUTES (64 << 10)

/* Strings follow: the path, owner, group, a link's text and where it leads, then names and values. */
struct __attribute__((packed)) facts {
	uint32_t strings_size, kind, mode, target_mode, uid, gid;
	uint64_t size;
	int64_t seconds;
	uint32_t nanoseconds;
};

static struct buffer strings;

static void put_string(const char *text)
{
	buffer_append(&strings, text, strlen(text) + 1);
}

/* Neighbours mostly share their owners, and a look-up reads a file. */
static void put_owners(uid_t uid, gid_t gid)
{
	static struct passwd *user;
	static struct group *group;

	if (!user || user->pw_uid != uid)
		user = getpwuid(uid);
	if (!group || group->gr_gid != gid)
		group = getgrgid(gid);
	put_string(user ? user->pw_name : "");
	put_string(group ? group->gr_name : "");
}

static void put_link(const char *path, struct facts *header)
{
	char text[PATH_MAX] = {0}, target[PATH_MAX];
	struct stat status;
	bool is_link = S_ISLNK(header->mode) && readlink(path, text, sizeof text - 1) > 0;
	bool leads_somewhere = is_link && realpath(path, target) && stat(target, &status) == 0;

	put_string(text);
	put_string(leads_somewhere ? target : "");
	header->target_mode = leads_somewhere ? status.st_mode : 0;
}

static void put_attributes(const char *path)
{
	static char names[MAX_ATTRIBUTES], value[MAX_ATTRIBUTES + 1];
	ssize_t total = listxattr(path, names, sizeof names), size;

	for (char *name = names; name - names < total; name += strlen(name) + 1) {
		if (strncmp(name, "user.", 5) || (size = getxattr(path, name, value, MAX_ATTRIBUTES)) < 0 ||
		    memchr(value, 0, size) || buffer_size(&strings) > 2 * MAX_ATTRIBUTES)
			continue;
		value[size] = 0;
		put_string(name);
		put_string(value);
	}
}

uint32_t put_record(enum record kind, const char *path, bool look)
{
	struct facts header = {.kind = kind};
	struct stat s;

	if (look && lstat(path, &s) == 0)
		header = (struct facts){0, kind, s.st_mode, 0, s.st_uid, s.st_gid, s.st_size, s.st_mtim.tv_sec,
					 s.st_mtim.tv_nsec};
	else if (kind == ENTRY)
		return 0;
	put_string(path);
	if (header.mode) {
		put_owners(header.uid, header.gid);
		put_link(path, &header);
		put_attributes(path);
	}
	header.strings_size = buffer_size(&strings);
	if (!fwrite(&header, sizeof header, 1, stdout) || !fwrite(buffer_front(&strings), header.strings_size, 1, stdout))
		_exit(1);
	buffer_consume(&strings, header.strings_size);
	return header.mode;
}

void finish_records(int error)
{
	fwrite(&(struct facts){.kind = END, .mode = error}, sizeof(struct facts), 1, stdout);
	exit(0);
}

static int is_name(const struct dirent *entry)
{
	return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

int each_in_folder(char *path, int (*visit)(char *path, int depth), int depth)
{
	struct dirent **names = NULL;
	int count = scandir(path, &names, is_name, alphasort), error = count < 0 ? errno : 0;
	size_t length = strlen(path), room = PATH_MAX - length;

	for (int i = 0; i < count; free(names[i++])) {
		if (!error && snprintf(path + length, room, length > 1 ? "/%s" : "%s", names[i]->d_name) >= (int)room)
			error = ENAMETOOLONG;
		error = error ?: visit(path, depth);
	}
	free(names);
	path[length] = 0;
	return error;
}

static int describe(const char *path)
{
	return put_record(ENTRY, path, true) ? 0 : errno;
}

/* What vanishes meanwhile is left out. */
static int list(char *path, int depth)
{
	bool deeper = S_ISDIR(put_record(ENTRY, path, true)) && depth > 1;
	int error = deeper ? each_in_folder(path, list, depth - 1) : 0;

	return error == ENOENT ? 0 : error;
}

static int make_folders_to(const char *path, const char *owner)
{
	struct user user;

	user_find(owner, &user);
	if (user.verdict.refusal)
		return ESRCH;
	return make_parents(path, user.uid, user.gid) ? 0 : errno;
}

static int make_folder(const char *path, const char *owner)
{
	char inside[PATH_MAX + 1];
	struct stat status;

	if (stat(path, &status) == 0)
		return S_ISDIR(status.st_mode) ? EEXIST : ENOTDIR;
	snprintf(inside, sizeof inside, "%s/", path);
	return make_folders_to(inside, owner) ?: describe(path);
}

/* Between file systems a move is a copy, which is left to the image's `mv`. */
static bool copy_across(const char *source, const char *target)
{
	int status;
	pid_t pid = fork();

	if (!pid) {
		execlp("mv", "mv", "-fT", "--", source, target, NULL);
		_exit(1);
	}
	return pid > 0 && waitpid(pid, &status, 0) == pid && !status;
}

static int move(const char *source, const char *target, const char *owner)
{
	struct stat status;
	int error = lstat(source, &status) < 0 ? errno : make_folders_to(target, owner);

	if (!error && rename(source, target) < 0)
		error = errno;
	if (error == EXDEV && copy_across(source, target))
		error = 0;
	return error ?: describe(target);
}

/* By descriptors, since a tree may be deeper than any path. */
int remove_tree(int parent, const char *name)
{
	if (unlinkat(parent, name, 0) == 0 || errno == ENOENT || errno == ENOTDIR)
		return 0;
	if (errno != EISDIR)
		return errno;
	DIR *folder = fdopendir(openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
	int error = folder ? 0 : errno;

	for (struct dirent *entry; !error && (entry = readdir(folder));)
		if (is_name(entry))
			error = remove_tree(dirfd(folder), entry->d_name);
	if (folder)
		closedir(folder);
	return error ?: unlinkat(parent, name, AT_REMOVEDIR) < 0 ? errno : 0;
}

static int set_attributes(const char *path, char **pairs)
{
	for (; pairs[0] && pairs[1]; pairs += 2)
		if (setxattr(path, pairs[0], pairs[1], strlen(pairs[1]), 0) < 0)
			return errno;
	return describe(path);
}

void run_file_tool(int argc, char **argv)
{
	char path[PATH_MAX];

	if (argc < 3 || strlcpy(path, argv[2], sizeof path) >= sizeof path)
		return;
	const char *tool = argv[1];

	if (!strcmp(tool, "--stat"))
		finish_records(describe(path));
	if (!strcmp(tool, "--list") && argc == 4)
		finish_records(each_in_folder(path, list, atoi(argv[3])));
	if (!strcmp(tool, "--make-folder") && argc == 4)
		finish_records(make_folder(path, argv[3]));
	if (!strcmp(tool, "--move") && argc == 5)
		finish_records(move(path, argv[3], argv[4]));
	if (!strcmp(tool, "--remove"))
		finish_records(strcmp(path, "/") ? remove_tree(AT_FDCWD, path) : EBUSY);
	if (!strcmp(tool, "--set-attributes"))
		finish_records(set_attributes(path, argv + 3));
	if (!strcmp(tool, "--watch") && argc == 4)
		watch_folder(path, atoi(argv[3]));
}
