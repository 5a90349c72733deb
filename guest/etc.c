#include "etc.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "buffer.h"
#include "fs.h"

#define OUR_LINE " # sandboxd"
/* As the fraction of a file's time, it shows that no command has written the file since the agent did. */
#define OUR_NANOSECONDS 1

static bool commands_may_edit(const char *path)
{
	return !strcmp(path, "etc/hosts") || !strcmp(path, "etc/resolv.conf");
}

void etc_note_written(const char *path)
{
	if (*path == '/' && commands_may_edit(path + 1))
		utimensat(AT_FDCWD, path, (struct timespec[]){{0, UTIME_OMIT}, {time(NULL), OUR_NANOSECONDS}}, 0);
}

bool etc_is_ours(const char *path, const struct stat *status)
{
	if (commands_may_edit(path))
		return status->st_mtim.tv_nsec == OUR_NANOSECONDS;
	return !strcmp(path, "etc/hostname") || !strcmp(path, "etc/mtab") || !strcmp(path, ".dockerenv");
}

/* In place, which touches no metadata when the size stays the same. */
static void overwrite(const char *path, const char *data, size_t size, mode_t mode)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_NONBLOCK | O_NOCTTY | O_CLOEXEC, mode);

	if (write_all(fd, data, size) && lseek(fd, 0, SEEK_END) > (off_t)size)
		ftruncate(fd, size);
	close(fd);
}

/* Images often have a dangling link there, since under Docker it makes no difference. */
static bool keep_if_regular(const char *path)
{
	struct stat status;

	if (stat(path, &status) == 0 && S_ISREG(status.st_mode))
		return true;
	remove(path);
	return false;
}

void etc_init(void)
{
	/* What libc assumes without the file. */
	static const char resolver[] = "nameserver 127.0.0.1\n";

	mkdir("/etc", 0755);
	keep_if_regular("/etc/hostname");
	keep_if_regular("/etc/hosts");
	if (!keep_if_regular("/etc/resolv.conf")) {
		overwrite("/etc/resolv.conf", resolver, strlen(resolver), 0644);
		etc_note_written("/etc/resolv.conf");
	}
	unlink("/etc/mtab");
	symlink("/proc/mounts", "/etc/mtab");
	/* Test suites look for it, to skip what needs systemd or real hardware. */
	overwrite("/.dockerenv", "", 0, 0755);
}

static void append_text(struct buffer *b, const char *text)
{
	buffer_append(b, text, strlen(text));
}

/* Keeps the image's own lines. */
static void update_hosts(const char *hostname)
{
	static bool updated_before;
	char *old = read_text("/etc/hosts"), *rest = old;
	struct buffer hosts = {0};
	struct stat status;
	bool edited = updated_before && stat("/etc/hosts", &status) == 0 && !etc_is_ours("etc/hosts", &status);

	if (!old && errno != ENOENT)
		return;
	if (!old || !strstr(old, "localhost"))
		append_text(&hosts, "127.0.0.1 localhost\n::1 localhost\n");
	bool names_ipv6 = old && strstr(old, "ip6-localhost");

	for (char *line; (line = strsep(&rest, "\n"));) {
		if (*line && !strstr(line, OUR_LINE)) {
			append_text(&hosts, line);
			append_text(&hosts, "\n");
		}
	}
	if (!names_ipv6)
		append_text(&hosts, "::1 ip6-localhost ip6-loopback\n");
	append_text(&hosts, "127.0.1.1 ");
	append_text(&hosts, hostname);
	append_text(&hosts, OUR_LINE "\n");
	overwrite("/etc/hosts", hosts.data, hosts.end, 0644);
	if (!edited)
		etc_note_written("/etc/hosts");
	updated_before = true;
	buffer_free(&hosts);
	free(old);
}

void etc_set_hostname(const char *hostname)
{
	char line[80];

	snprintf(line, sizeof line, "%s\n", hostname);
	overwrite("/etc/hostname", line, strlen(line), 0644);
	update_hosts(hostname);
}
