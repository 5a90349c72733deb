/* Makes a clone a machine of its own: entropy, clock, boot id, name and working directory. */
#pragma once
#include "wire.h"

/* `own_kernel` is false in a container, whose entropy and clock are the host's. */
void prepare_init(bool own_kernel);
void prepare_for_snapshot(void);
void handle_prepare(struct request *r);
