#include "root.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "etc.h"
#include "fs.h"

#define MOST_LINKS 40

const char *root_options(unsigned layers, const char *more)
{
	static char options[128 + 12 * MOST_LAYERS];
	char *end = options + sprintf(options, "upperdir=/scratch/upper,workdir=/scratch/work,%s,lowerdir=", more);

	mkdir("/scratch/upper", 0755);
	mkdir("/scratch/work", 0755);
	/* An image may have no layers, but an overlay needs one. */
	if (!layers) {
		make_parents("/lower/0/", 0, 0);
		layers = 1;
	}
	while (layers--)
		end += sprintf(end, "/lower/%u%s", layers, layers ? ":" : "");
	return options;
}

/* As `mkdir -p`, but it also makes what a dangling link names. Leaves the working directory there. */
static bool enter_making(char *path, int *links)
{
	if (*path == '/' && chdir("/") < 0)
		return false;
	for (char *name; (name = strsep(&path, "/"));) {
		if (!*name || chdir(name) == 0)
			continue;
		char target[PATH_MAX];
		ssize_t size = errno == ENOENT ? readlink(name, target, sizeof target - 1) : -1;

		if (size >= 0)
			target[size] = 0;
		if (size >= 0 ? ++*links > MOST_LINKS || !enter_making(target, links) : mkdir(name, 0755) < 0 || chdir(name) < 0)
			return false;
	}
	return true;
}

void root_complete(char **folders, size_t count)
{
	/* One that cannot be a folder is left out. */
	for (size_t i = 0; i < count; i++) {
		enter_making(folders[i], &(int){0});
		if (chdir("/") < 0)
			break;
	}
	etc_init();
	make_shared_directory("/tmp", 01777);
}
