#pragma once

#define WHITEOUT ".wh."
#define OPAQUE ".wh..opq"

/* Writes what the sandbox has changed to stdout, as an OCI layer. It needs the handles of overlay.h.
 * stdin has the inode numbers (u64) of writable folders whose overlay attributes only the host can read.
 */
void write_changes(void);
