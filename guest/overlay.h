/* Handles on the root's overlay, which outlast the switch of root and any mount that the sandbox makes. */
#pragma once

/* Where a command that was lent them finds the writable folder, and the merged tree. */
enum { LENT_UPPER = 3, LENT_MERGED, AFTER_LENT };

/* Call with the overlay mounted, and before switching to it. */
void overlay_keep(const char *upper, const char *merged);
/* In a command's new process. */
void overlay_lend(void);
