#pragma once
#include <stdint.h>

/* Writes what the sandbox uses, as u64: CPU in ns, memory and page cache in bytes, then the disk's used and total. */
void write_usage(uint64_t memory_bytes);
