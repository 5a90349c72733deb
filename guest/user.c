#include "user.h"

#include <stdlib.h>
#include <string.h>

#include "fs.h"

enum { NAME = 0, ID = 2, PRIMARY_GROUP = 3, MEMBERS = 3, HOME = 5, FIELDS = 7 };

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
		strlcpy(user->home, *fields[HOME] ? fields[HOME] : "/", sizeof user->home);
	} else if (user->uid) {
		/* Images name uids that have no entry, and expect root's group for them. */
		strlcpy(user->name, wanted, sizeof user->name);
		strcpy(user->home, "/");
	}
	free(text);
	return found || numeric || !strcmp(wanted, "root");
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
	const size_t capacity = sizeof user->groups / sizeof *user->groups;
	unsigned gid;

	while (next_entry(&rest, fields, &gid))
		for (char *member; (member = strsep(&fields[MEMBERS], ","));)
			if (!strcmp(member, user->name) && user->group_count < capacity)
				user->groups[user->group_count++] = gid;
	free(text);
}

enum refusal user_find(const char *spec, struct user *user)
{
	char copy[sizeof user->name], *group = copy;

	user->uid = user->gid = user->group_count = 0;
	strcpy(user->name, "root");
	strcpy(user->home, "/root");
	if (!*spec)
		return ACCEPTED;
	if (strlcpy(copy, spec, sizeof copy) >= sizeof copy || !find_account(strsep(&group, ":"), user))
		return NO_USER;
	if (group && *group)
		return find_group(group, &user->gid) ? ACCEPTED : NO_GROUP;
	find_memberships(user);
	return ACCEPTED;
}
