#include "user.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "blame.h"
#include "fs.h"

enum { NAME = 0, ID = 2, PRIMARY_GROUP = 3, MEMBERS = 3, HOME = 5, FIELDS = 7 };

/* As many as Linux takes. */
static gid_t groups[65536];

static bool parse_id(const char *text, unsigned *id)
{
	if (!*text || text[strspn(text, "0123456789")] || strtoull(text, NULL, 10) >= UINT32_MAX)
		return false;
	*id = strtoul(text, NULL, 10);
	return true;
}

/* Splits the next well-formed line in place. Fields that it lacks are empty. */
static bool next_entry(char **text, char *fields[FIELDS], unsigned *id)
{
	for (char *line; (line = strsep(text, "\n"));) {
		for (int i = 0; i < FIELDS; i++)
			fields[i] = line ? strsep(&line, ":") : "";
		if (parse_id(fields[ID], id))
			return true;
	}
	return false;
}

static bool find_account(const char *wanted, struct user *user)
{
	char *text = read_text("/etc/passwd"), *rest = text, *fields[FIELDS];
	bool numeric = parse_id(wanted, &user->uid), found = false;
	unsigned uid;

	while (!found && next_entry(&rest, fields, &uid))
		found = numeric ? uid == user->uid : !strcmp(fields[NAME], wanted);
	if (found) {
		user->uid = uid;
		parse_id(fields[PRIMARY_GROUP], &user->gid);
		strlcpy(user->name, fields[NAME], sizeof user->name);
		strlcpy(user->home, fields[HOME], sizeof user->home);
	} else if (numeric && !user->uid) {
		strcpy(user->name, "root");
	}
	free(text);
	/* Images name uids that have no entry, and expect root's group for them. */
	return found || numeric || !strcmp(wanted, "root");
}

/* Where two names share a uid, Docker gives both the first one's. */
static void find_home(struct user *user)
{
	struct user first;
	char uid[16];

	sprintf(uid, "%u", user->uid);
	strcpy(first.home, user->home);
	find_account(uid, &first);
	strcpy(user->home, first.home);
}

static bool find_group(const char *wanted, gid_t *gid)
{
	if (parse_id(wanted, gid))
		return true;
	char *text = read_text("/etc/group"), *rest = text, *fields[FIELDS];
	bool found = false;

	while (!found && next_entry(&rest, fields, gid))
		found = !strcmp(fields[NAME], wanted);
	free(text);
	return found;
}

static void find_memberships(struct user *user)
{
	char *text = read_text("/etc/group"), *rest = text, *fields[FIELDS];
	const size_t capacity = sizeof groups / sizeof *groups;
	unsigned gid;

	while (next_entry(&rest, fields, &gid))
		for (char *member; (member = strsep(&fields[MEMBERS], ","));)
			if (!strcmp(member, user->name) && gid != user->gid && user->group_count < capacity)
				groups[user->group_count++] = gid;
	free(text);
}

static enum refusal look_up(const char *spec, struct user *user)
{
	char copy[sizeof user->name], *group = copy;

	if (strlcpy(copy, spec, sizeof copy) >= sizeof copy)
		return NO_USER;
	strcpy(user->name, strsep(&group, ":"));
	if (!find_account(*copy ? copy : "0", user))
		return NO_USER;
	if (*copy)
		find_home(user);
	if (group && *group && !find_group(group, &user->gid))
		return NO_GROUP;
	groups[user->group_count++] = user->gid;
	if (!group || !*group)
		find_memberships(user);
	return ACCEPTED;
}

void user_find(const char *spec, struct user *user)
{
	*user = (struct user){.groups = groups, .home = "/"};
	if ((user->verdict.refusal = look_up(spec, user)))
		user->verdict.error = blame_sandbox_for_accounts() ? ESTALE : ENOENT;
}
