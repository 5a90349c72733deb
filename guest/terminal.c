#include "terminal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <termios.h>

#define OPEN_PEER 0x5441 /* TIOCGPTPEER; musl has no kernel headers */

int terminal_open(uint32_t rows, uint32_t columns, int stdio[3])
{
	int master = open("/dev/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
	struct termios modes;

	stdio[0] = stdio[1] = stdio[2] = -1;
	if (master < 0 || unlockpt(master) < 0)
		return master;
	for (int i = 0; i < 3; i++)
		stdio[i] = ioctl(master, OPEN_PEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
	/* Backspace then erases a whole character. */
	if (tcgetattr(master, &modes) == 0) {
		modes.c_iflag |= IUTF8;
		tcsetattr(master, TCSANOW, &modes);
	}
	terminal_resize(master, rows, columns);
	return master;
}

void terminal_resize(int master, uint32_t rows, uint32_t columns)
{
	ioctl(master, TIOCSWINSZ, &(struct winsize){.ws_row = rows, .ws_col = columns});
}
