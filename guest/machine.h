/* The two ways to become a sandbox. Each returns the socket that the host will dial. */
#pragma once
#include <stdint.h>
#include <sys/types.h>

/* As /init of a microVM's initramfs, which stays its root until MOUNT. */
int boot_microvm(void);
/* As PID 1 under bubblewrap. A `first_id` other than zero is the host's uid for the sandbox's root. */
int enter_container(uint64_t disk_bytes, uint64_t memory_bytes, uid_t first_id, unsigned layers);
