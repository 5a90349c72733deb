/* A microVM boots blank, with no root. MOUNT makes one of the layers that the host has put in its drives. */
#pragma once
#include "wire.h"

void drives_init(void);
void handle_mount(struct request *r);
/* Goes through a mount's motions on a placeholder, so that the real one finds the kernel's pages in place. */
void drives_rehearse(void);
