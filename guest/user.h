/* Users, as the sandbox's own /etc/passwd and /etc/group define them. */
#pragma once
#include <sys/types.h>

#include "wire.h"

struct user {
	uid_t uid;
	gid_t gid, groups[64];
	size_t group_count;
	char name[256], home[1024];
};

/* `spec` is a name or a uid, with an optional ":group". The empty one is root, without a look-up. */
enum refusal user_find(const char *spec, struct user *user);
