#pragma once

/* Serves the launcher on stdin, a packet socket, until that closes. */
int serve_spawns(void);
