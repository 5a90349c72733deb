/*
 * Helps or ends a process whose data leaves no room for its code. Each page of code that it reads then evicts
 * another, which Linux takes for progress, so the OOM killer never comes and the process never ends.
 */
#pragma once

/* Only in a microVM. Under bubblewrap, code is in the host's page cache. */
void thrash_init(void);
