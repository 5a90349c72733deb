/* Users, as the sandbox's own /etc/passwd and /etc/group define them. */
#pragma once
#include <sys/types.h>

#include "wire.h"

struct user {
	struct verdict verdict; /* why there is none such: ESTALE if the sandbox changed those files, else ENOENT */
	uid_t uid;
	gid_t gid, *groups; /* valid until the next look-up */
	size_t group_count;
	char name[256], home[1024];
};

/* `spec` is a name or a uid, with an optional ":group". The empty one is uid 0. */
void user_find(const char *spec, struct user *user);
