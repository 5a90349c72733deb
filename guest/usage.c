#include "usage.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "fs.h"
#include "processes.h"

/* With that of the children that it has reaped. */
static uint64_t cpu_ticks(pid_t pid)
{
	unsigned long t[4] = {0};
	char text[512], *fields;

	process_read(pid, "stat", text, sizeof text);
	if ((fields = strrchr(text, ')')))
		sscanf(fields, ") %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lu %lu %lu %lu", t, t + 1, t + 2, t + 3);
	return t[0] + t[1] + t[2] + t[3];
}

void write_usage(uint64_t memory_bytes)
{
	uint64_t used_kib = 0, cache_kib = 0;
	struct statvfs disk = {0};
	char text[4096];

	processes_init();
	uint64_t ticks = cpu_ticks(1);

	for (pid_t pid = processes_first(); pid; pid = processes_next()) {
		ticks += cpu_ticks(pid);
		process_read(pid, "status", text, sizeof text);
		used_kib += number_after(text, "\nRssAnon:") + number_after(text, "\nRssShmem:");
	}
	read_start(open("/proc/meminfo", O_RDONLY), text, sizeof text);
	uint64_t total_kib = number_after(text, "MemTotal:");

	/* Otherwise the kernel is the host's, and so are its figures. */
	if (total_kib <= memory_bytes >> 10) {
		used_kib = total_kib - MIN(total_kib, number_after(text, "MemAvailable:"));
		cache_kib = number_after(text, "\nCached:");
	}
	statvfs("/", &disk);
	uint64_t facts[] = {ticks * (1000000000 / sysconf(_SC_CLK_TCK)), used_kib << 10, cache_kib << 10,
			    (disk.f_blocks - disk.f_bavail) * disk.f_frsize, disk.f_blocks * disk.f_frsize};

	write_all(STDOUT_FILENO, (const char *)facts, sizeof facts);
}
