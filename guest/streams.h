/* Byte streams between the host and a socket in the sandbox. They outlive connections, and end with the link. */
#pragma once
#include "wire.h"

void streams_close_all(void);
/* The connection is gone, and the host will ask again for what it was waiting for. */
void streams_forget_requests(void);

void handle_connect(struct request *r);
/* The stream is the stdin and stdout of the agent's own program, run as root with these arguments. */
void handle_tool(struct request *r);
void handle_send(struct request *r);
void handle_receive(struct request *r);
void handle_close(struct request *r);
