/* The one connection to the host: accepting, framing, the handshake and dispatch. */
#pragma once

void connection_listen(int listener);
/* Sends the replies of this turn of the loop in one write. */
void connection_flush(void);
