/*
 * Whose doing it is when a command's directory or user is no good. It is the caller's only where the
 * files show that nothing has touched it since the sandbox began, so that no code escapes its score.
 */
#pragma once
#include "wire.h"

/* The sandbox begins now. `workdir` may have just been made. */
void blame_begin(const char *workdir);
bool blame_sandbox_for_directory(const char *path, int error);
bool blame_sandbox_for_accounts(void);
