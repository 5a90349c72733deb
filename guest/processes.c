#include "processes.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "fatal.h"
#include "fs.h"

static DIR *proc;

void processes_init(void)
{
	if (!(proc = opendir("/proc")))
		fatal("cannot open /proc");
}

pid_t processes_first(void)
{
	rewinddir(proc);
	return processes_next();
}

pid_t processes_next(void)
{
	for (struct dirent *entry; (entry = readdir(proc));) {
		pid_t pid = atoi(entry->d_name);

		if (pid > 1)
			return pid;
	}
	return 0;
}

void process_read(pid_t pid, const char *file, char *text, size_t capacity)
{
	char path[48];

	snprintf(path, sizeof path, "%d/%s", pid, file);
	int fd = openat(dirfd(proc), path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

	read_start(fd, text, capacity);
	close(fd);
}

uint64_t process_resident_kib(pid_t pid)
{
	char text[4096];

	process_read(pid, "status", text, sizeof text);
	return number_after(text, "\nRssAnon:") + number_after(text, "\nRssShmem:");
}
